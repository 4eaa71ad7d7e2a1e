"""Map a GGUF file's tensor names to those of transformers."""

import re

NameMap = dict[str, str]  # by a tensor's name within its block, with or without the suffix
_IN_BLOCK = re.compile(r"blk\.(\d{1,6})\.(.*)")
_ONE_EXPERT = re.compile(r"ffn_(gate|up|down)\.(\d+)")  # as early Mixtral files have them


def map_ffn_names(suffix: str, module: str) -> NameMap:
    """Map the FFN tensors whose GGUF names end in `suffix` to those of `module`."""
    return {f"ffn_{n}{suffix}": f"{module}.{n}_proj" for n in ("gate", "up", "down", "gate_up")}


def map_attention_names(module: str) -> NameMap:
    return {f"attn_{n}": f"{module}.{n}_proj" for n in "qkv"} | {"attn_output": f"{module}.o_proj"}


def map_recurrent_names(module: str) -> NameMap:
    """Map the tensors that Mamba and Gated DeltaNet have in common."""
    return {
        "ssm_a": f"{module}.A_log",
        "ssm_dt.bias": f"{module}.dt_bias",
        "ssm_conv1d": f"{module}.conv1d",
        "ssm_norm": f"{module}.norm",
        "ssm_out": f"{module}.out_proj",
    }


_DEFAULT_NAMES = {
    "token_embd": "embed_tokens",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "output": "lm_head",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **map_attention_names("self_attn"),
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **map_ffn_names("", "mlp"),
    **map_ffn_names("_exps", "mlp.experts"),
    **map_ffn_names("_shexp", "mlp.shared_expert"),
    **{f"nextn.{name}": name for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"nextn.shared_head_{name}": f"shared_head.{name}" for name in ("norm", "head")},
}


def split_block_index(name: str) -> tuple[int | None, str]:
    """Return the block index in `name` or None, and the rest of the name."""
    match = _IN_BLOCK.fullmatch(name)
    return (int(match[1]), match[2]) if match else (None, name)


def get_original_name(name: str, overrides: NameMap) -> str:
    (block, rest), names = split_block_index(name), _DEFAULT_NAMES | overrides
    stem, dot, suffix = rest.rpartition(".")
    if expert := _ONE_EXPERT.fullmatch(stem):
        stem = f"mlp.experts.{expert[2]}.{expert[1]}_proj"
    original = names.get(rest, names.get(stem, stem) + dot + suffix)
    return original if block is None else f"layers.{block}.{original}"
