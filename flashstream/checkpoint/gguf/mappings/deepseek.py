"""DeepSeek V3 to V4, Kimi K2, and GLM from 4.5 to 5."""

from dataclasses import replace

from flashstream.checkpoint.gguf.header import Config, GgufHeader, Key
from flashstream.checkpoint.gguf.mappings import experts
from flashstream.checkpoint.gguf.mappings.base import ArchitectureMapping
from flashstream.checkpoint.gguf.rope import read_log_multiplier, read_rope_base, read_rope_settings
from flashstream.checkpoint.gguf.tensor_names import NameMap
from flashstream.errors import CheckpointError

_GLM_FLASH = ((47, 154880), (48, 154880))  # layers and vocabulary
_GLM_52_CONTEXT = 1 << 20
_INDEXER_KEYS = {
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
}


def _read_glm4(header: GgufHeader) -> Config:
    return experts.read_router_settings(header) | {
        "attention_bias": header.has_layer_tensor("attn_q.bias", "attn_qkv.bias"),
        "use_qk_norm": header.has_layer_tensor("attn_q_norm.weight"),
    }


def _read_latent_attention(header: GgufHeader) -> Config:
    # Older files, with one attn_kv_b, give the heads' sizes in the standard keys.
    key_dim = header.get_int("attention.key_length_mla", header.head_dim)
    value_dim = header.get_int("attention.value_length", key_dim)
    rotary_dim, mscale = header.get_int(Key.ROTARY_DIM), 10 * read_log_multiplier(header)
    return {
        "q_lora_rank": header.get_int("attention.q_lora_rank", minimum=0),
        "kv_lora_rank": header.get_int("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary_dim,
        "qk_nope_head_dim": key_dim - rotary_dim,
        "v_head_dim": header.get_int("attention.value_length_mla", value_dim),
        "partial_rotary_factor": 1,
        "rope_scaling": read_rope_settings(header) | {"mscale": mscale, "mscale_all_dim": mscale},
    }


def _read_deepseek32(header: GgufHeader) -> Config:
    return experts.read_router_settings(header) | _read_latent_attention(header)


def _read_deepseek3(header: GgufHeader) -> Config:
    is_glm_flash = (header.layer_count, header.vocab_size) in _GLM_FLASH  # llama.cpp's test
    default_scoring = experts.SIGMOID if is_glm_flash else experts.SOFTMAX
    if (header.get(Key.SCORING) or default_scoring) != experts.SIGMOID:
        raise CheckpointError(
            f"{header.origin}: {Key.SCORING} is not sigmoid; DeepSeek V2's router is not supported"
        )
    return _read_deepseek32(header)


def _read_glm5(header: GgufHeader) -> Config:
    config = _read_deepseek32(header)
    if (key := "attention.indexer.types") in header:
        types = ["full" if is_full else "shared" for is_full in header.get_layer_values(key)]
        return config | {"indexer_types": types}
    if header.max_context >= _GLM_52_CONTEXT:  # llama.cpp's test for shared indexers
        return config | {"index_topk_freq": 4, "index_skip_topk_offset": 3}
    return config


def _read_swiglu_limit(header: GgufHeader) -> float:
    """Return the clamp, which must be the same for all experts."""
    limits = header.get_layer_values("swiglu_clamp_exp")
    for name in ("swiglu_clamp_exp", "swiglu_clamp_shexp"):
        is_valid = limits[0] and set(header.get_layer_values(name, limits)) == {limits[0]}
        header.reject_if(not is_valid, name)
    return limits[0]


def _read_deepseek4(header: GgufHeader) -> Config:
    # Some of its files declare a layer for multi-token prediction, but have only ordinary blocks.
    prefix = f"blk.{header.block_count - 1}."
    has_mtp = any(name.startswith(f"{prefix}nextn.") for name in header.tensors)
    is_ordinary = f"{prefix}attn_norm.weight" in header.tensors and not has_mtp
    return experts.read_router_settings(header) | {
        "num_hidden_layers": header.block_count if is_ordinary else header.layer_count,
        "compress_ratios": header.get_ints("attention.compress_ratios"),
        "num_hash_layers": header.get_int("hash_layer_count", minimum=0),
        "rope_theta": read_rope_base(header),
        "swiglu_limit": _read_swiglu_limit(header),
    }


def _map_compressor_names(gguf_name: str, module: str) -> NameMap:
    return {
        f"{gguf_name}_compressor_kv": f"{module}.kv_proj",
        f"{gguf_name}_compressor_gate": f"{module}.gate_proj",
        f"{gguf_name}_compressor_norm": f"{module}.kv_norm",
        f"{gguf_name}_compressor_ape.weight": f"{module}.position_bias",
    }


def _map_stream_gate_names(gguf_name: str, module: str) -> NameMap:
    return {f"{gguf_name}_{name}.weight": module + name for name in ("fn", "base", "scale")}


_DEEPSEEK3 = ArchitectureMapping(
    "deepseek_v3",
    _read_deepseek3,
    custom_keys=(Key.GROUP_COUNT, Key.ROTARY_DIM),
    required_values={"attention.temperature_scale": 0},
    tensor_names={
        **experts.map_expert_names("mlp"),
        **{f"attn_{n}": f"self_attn.{n}_proj" for n in ("q_a", "q_b", "k_b", "v_b", "kv_b")},
        **{f"attn_{n}_norm": f"self_attn.{n}_layernorm" for n in ("q_a", "kv_a")},
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    },
)
_DEEPSEEK32 = replace(
    _DEEPSEEK3,
    model_type="deepseek_v32",
    read_settings=_read_deepseek32,
    renamed_keys=_INDEXER_KEYS,
    required_values={Key.SCORING: experts.SIGMOID},
    tensor_names={
        **_DEEPSEEK3.tensor_names,
        "indexer.attn_k": "self_attn.indexer.wk",
        "indexer.attn_q_b": "self_attn.indexer.wq_b",
        "indexer.k_norm": "self_attn.indexer.k_norm",
        "indexer.proj": "self_attn.indexer.weights_proj",
    },
)
_DEEPSEEK4 = ArchitectureMapping(
    "deepseek_v4",
    _read_deepseek4,
    renamed_keys={
        **_INDEXER_KEYS,
        Key.WINDOW: "sliding_window",
        "attention.q_lora_rank": "q_lora_rank",
        "attention.output_group_count": "o_groups",
        "attention.output_lora_rank": "o_lora_rank",
        "attention.compress_rope_freq_base": "compress_rope_theta",
        "hyper_connection.count": "hc_mult",
        "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
        "hyper_connection.epsilon": "hc_eps",
    },
    custom_keys=(Key.ROTARY_DIM, "embedding_length_out"),  # the second spans all streams
    required_values={
        Key.SCORING: experts.SQRT_SOFTPLUS,
        "expert_weights_norm": True,
        Key.ATTENTION_FACTOR: 1,
    },
    tensor_names={
        **experts.map_expert_names("mlp"),
        "ffn_gate_tid2eid.weight": "mlp.gate.tid2eid",
        **{f"attn_{n}": f"self_attn.{n}_proj" for n in ("q_a", "q_b", "kv")},
        **{f"attn_output_{n}": f"self_attn.o_{n}_proj" for n in "ab"},
        "attn_q_a_norm": "self_attn.q_a_norm",
        "attn_kv_a_norm": "self_attn.kv_norm",
        **_map_compressor_names("attn", "self_attn.compressor"),
        **_map_compressor_names("indexer", "self_attn.compressor.indexer"),
        "indexer.attn_q_b": "self_attn.compressor.indexer.q_b_proj",
        "indexer.proj": "self_attn.compressor.indexer.scorer.weights_proj",
        **_map_stream_gate_names("hc_attn", "attn_hc."),
        **_map_stream_gate_names("hc_ffn", "ffn_hc."),
        **_map_stream_gate_names("output_hc", "hc_head.hc_"),
    },
    unused_tensors=("exp_probs_b_vl.bias",),  # it routes only an image's tokens
)
MAPPINGS = {
    "deepseek2": _DEEPSEEK3,
    "deepseek32": _DEEPSEEK32,
    "deepseek4": _DEEPSEEK4,
    "glm4moe": ArchitectureMapping(
        "glm4_moe",
        _read_glm4,
        custom_keys=(Key.GROUP_COUNT,),
        required_values={Key.SCORING: experts.SIGMOID},
        tensor_names=experts.map_expert_names("mlp"),
    ),
    "glm-dsa": replace(_DEEPSEEK32, model_type="glm_moe_dsa", read_settings=_read_glm5),
}
