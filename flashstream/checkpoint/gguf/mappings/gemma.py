"""Gemma 3 and 4, and Muse-Glimmer, which has the same arrangement of norms."""

from flashstream.architecture.serialization import FULL_ATTENTION, SLIDING_ATTENTION
from flashstream.checkpoint.families.rope import ORIGINAL_CONTEXT_KEY
from flashstream.checkpoint.gguf.header import Config, GgufHeader, Key
from flashstream.checkpoint.gguf.mappings.base import ArchitectureMapping
from flashstream.checkpoint.gguf.rope import (
    FREQUENCIES_TENSOR,
    read_rope_base,
    read_rope_scaling,
    require_one_base,
)
from flashstream.checkpoint.gguf.tensor_names import map_ffn_names
from flashstream.errors import CheckpointError

_NORMS = {"ffn_norm": "pre_feedforward_layernorm"}
_CAP_KEY, _DEFAULT_CAP = "final_logit_softcapping", 30
_SLIDING_HEAD_DIMS = ("attention.key_length_swa", "attention.value_length_swa")
_SLIDING_SIZES = (*_SLIDING_HEAD_DIMS, "rope.dimension_count_swa")
_UNROTATED_DIVISOR = 1e20  # a larger divisor means that the pair is not rotated
_HEAD_NORMS = ("attn_q_norm.weight", "attn_k_norm.weight")


def _read_gemma3(header: GgufHeader) -> Config:
    # No file has this key: llama.cpp recognises the one size that differs by its layer count.
    is_27b = header.layer_count == 62
    scalar = header.hidden_size // header.head_count if is_27b else header.head_dim
    return header.read_window_settings(period=6) | {
        "query_pre_attn_scalar": scalar,
        "sliding_window_pattern": 1,  # unless the file has a window
        ORIGINAL_CONTEXT_KEY: None,
    }


def _read_gemma4_ropes(header: GgufHeader) -> Config:
    """Read the full layers' frequency divisors: 1 for each rotated pair, then very large ones."""
    header.reject_if(read_rope_scaling(header)[0] != "default", "rope.scaling.factor")
    divisors, tensor = header.read_vector(FREQUENCIES_TENSOR), header.tensors[FREQUENCIES_TENSOR]
    pair_count = int((divisors == 1).sum())
    if 2 * len(divisors) != header.head_dim or (divisors[pair_count:] < _UNROTATED_DIVISOR).any():
        raise CheckpointError(f"{tensor} has frequencies that are not supported")
    full = {"rope_type": "proportional", "rope_theta": read_rope_base(header)}
    return {
        FULL_ATTENTION: full | {"partial_rotary_factor": (2 * pair_count + 0.5) / header.head_dim},
        SLIDING_ATTENTION: {"rope_theta": read_rope_base(header, Key.SLIDING_ROPE_BASE)},
    }


def _read_gemma4_heads(header: GgufHeader, sliding_mask: list[bool]) -> Config:
    sliding_dim = header.get_int(_SLIDING_SIZES[0])
    for key in _SLIDING_SIZES:
        header.require_value(key, sliding_dim)
    dims = [sliding_dim if is_sliding else header.head_dim for is_sliding in sliding_mask]
    counts = enumerate(header.get_layer_ints(Key.KV_HEAD_COUNT, header.head_count))
    return {str(n): {"head_dim": dims[n], "num_key_value_heads": count} for n, count in counts}


def _read_gemma4(header: GgufHeader) -> Config:
    mask, sizes = header.get_sliding_mask(period=6), header.get_layer_ints(Key.FFN_LENGTH)
    header.reject_if(mask[-1], f"{Key.WINDOW}_pattern")
    shared_count = header.get_int("attention.shared_kv_layers", minimum=0, maximum=len(sizes) - 1)
    widened = [sizes[0]] * (header.layer_count - shared_count) + [2 * sizes[0]] * shared_count
    header.reject_if(len(set(sizes)) > 1 and sizes != widened, Key.FFN_LENGTH)
    prefix = f"blk.{mask.index(False)}.attn_"  # of the first full layer
    has_values = any(f"{prefix}{name}.weight" in header.tensors for name in ("v", "qkv"))
    return header.read_window_settings(period=6) | {
        "per_layer_config": _read_gemma4_heads(header, mask),
        "rope_parameters": _read_gemma4_ropes(header),
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": shared_count,
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": len(set(sizes)) > 1,
        "hidden_size_per_layer_input": header.get_int(
            "embedding_length_per_layer_input", minimum=0
        ),
        "enable_moe_block": header.has_layer_tensor("ffn_gate_inp.weight"),
        _CAP_KEY: header.get(_CAP_KEY, _DEFAULT_CAP) or None,
    }


def _read_constant_norm(header: GgufHeader, norm: str) -> float:
    """Return the single value of the tensors `norm`, in which the converter stores a factor."""
    weights = set[float]()
    for name in (f"blk.{n}.{norm}" for n in range(header.layer_count)):
        weights.update(header.read_vector(name).tolist())
        if len(weights) != 1:
            raise CheckpointError(
                f"{header.tensors[name]} must be one number, the same in every layer"
            )
    return weights.pop()


def _read_muse(header: GgufHeader) -> Config:
    require_one_base(header)
    query_scale, key_scale = (_read_constant_norm(header, norm) for norm in _HEAD_NORMS)
    return header.read_window_settings(period=4) | {
        "layer_rope_theta": header.get_sliding_mask(period=4),
        "qk_scale_factor": query_scale * key_scale,
        "output_multiplier": header.get_float("logit_scale"),
        _CAP_KEY: header.get_float(_CAP_KEY, _DEFAULT_CAP),
    }


MAPPINGS = {
    "gemma3": ArchitectureMapping(
        "gemma3_text",
        _read_gemma3,
        # The second key is Ollama's.
        renamed_keys={_CAP_KEY: _CAP_KEY, "rope.local.freq_base": "rope_local_base_freq"},
        tensor_names=_NORMS,
    ),
    "gemma4": ArchitectureMapping(
        "gemma4_text",
        _read_gemma4,
        renamed_keys={"expert_count": "num_experts", "expert_used_count": "top_k_experts"},
        custom_keys=(Key.KV_HEAD_COUNT, Key.FFN_LENGTH, *_SLIDING_SIZES),
        tensor_names={
            **_NORMS,
            "per_layer_model_proj": "per_layer_model_projection",
            "per_layer_proj_norm": "per_layer_projection_norm",
            "inp_gate": "per_layer_input_gate",
            "proj": "per_layer_projection",
            "post_norm": "post_per_layer_input_norm",
            "layer_output_scale.weight": "layer_scalar",
            "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
            **{f"post_ffw_norm_{n}": f"post_feedforward_layernorm_{n}" for n in "12"},
            **map_ffn_names("_exps", "experts"),
            "ffn_gate_inp": "gate.proj",
            "ffn_gate_inp.scale": "gate.scale",
            "ffn_down_exps.scale": "gate.per_expert_scale",
        },
    ),
    "muse-glimmer": ArchitectureMapping(
        "muse_glimmer_text",
        _read_muse,
        tensor_names={**_NORMS, "attn_gate": "self_attn.gate_proj"},
        unused_tensors=_HEAD_NORMS,
        norms_without_offset=("output_norm",),
        permutes_qk=True,
    ),
}
