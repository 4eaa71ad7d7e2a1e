"""Granite 4, Nemotron-H and LFM2. In their files, a layer with no KV heads has no attention."""

from dataclasses import replace

from flashstream.architecture.serialization import FULL_ATTENTION, LINEAR_ATTENTION
from flashstream.checkpoint.families.lfm2 import CONVOLUTION
from flashstream.checkpoint.gguf.header import Config, GgufHeader, Key
from flashstream.checkpoint.gguf.mappings import experts
from flashstream.checkpoint.gguf.mappings.base import ArchitectureMapping
from flashstream.checkpoint.gguf.mappings.llama import GRANITE_KEYS
from flashstream.checkpoint.gguf.tensor_names import (
    NameMap,
    map_attention_names,
    map_ffn_names,
    map_recurrent_names,
)


def _read_layer_types(header: GgufHeader, recurrent_type: str = LINEAR_ATTENTION) -> list[str]:
    kv_head_counts = header.get_layer_ints(Key.KV_HEAD_COUNT, header.head_count)
    return [FULL_ATTENTION if count else recurrent_type for count in kv_head_counts]


def _read_mamba(header: GgufHeader) -> Config:
    head_count = header.get_int("ssm.time_step_rank")
    return {
        "mamba_n_heads": head_count,
        "mamba_d_head": header.get_multiple("ssm.inner_size", head_count) // head_count,
        "mamba_d_state": header.get_int("ssm.state_size"),
        "mamba_n_groups": header.get_int("ssm.group_count"),
        "mamba_d_conv": header.get_int("ssm.conv_kernel"),
        "mamba_conv_bias": header.has_layer_tensor("ssm_conv1d.bias"),
    }


def _map_mamba_names(module: str) -> NameMap:
    return map_recurrent_names(module) | {"ssm_in": f"{module}.in_proj", "ssm_d": f"{module}.D"}


def _read_granite4(header: GgufHeader) -> Config:
    expert_count = header.get_int("expert_count", minimum=0)
    has_rope = header.get_bool("rope.scaling.finetuned", True)
    shared_key = "expert_shared_feed_forward_length" if expert_count else Key.FFN_LENGTH
    return _read_mamba(header) | {
        "layer_types": _read_layer_types(header),
        "mamba_expand": header.get_multiple("ssm.inner_size", header.hidden_size)
        // header.hidden_size,
        "position_embedding_type": "rope" if has_rope else "nope",
        "num_local_experts": expert_count,
        "shared_intermediate_size": header.get_uniform_value(shared_key),
    }


def _read_nemotron(header: GgufHeader) -> Config:
    ffn_type = "moe" if header.get("expert_count") else "mlp"
    layers = zip(_read_layer_types(header), header.get_layer_ints(Key.FFN_LENGTH), strict=True)
    types = [ffn_type if ffn_size else mixer_type for mixer_type, ffn_size in layers]
    config = _read_mamba(header) | experts.read_router_settings(header)
    return config | {"layer_types": types, "partial_rotary_factor": 1}


def _read_lfm2(header: GgufHeader) -> Config:
    return {
        "layer_types": _read_layer_types(header, CONVOLUTION),
        "conv_L_cache": header.get_int("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,  # the converter has adjusted it
        "num_dense_layers": header.get_int("leading_dense_block_count", minimum=0),
    }


# It has no RoPE, so its queries and keys may stay in the order that the converter gave both.
_NEMOTRON = ArchitectureMapping(
    "nemotron_h",
    _read_nemotron,
    renamed_keys={"expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size"},
    custom_keys=(Key.GROUP_COUNT, Key.ROTARY_DIM),
    required_values={"moe_latent_size": 0, Key.SCORING: experts.SIGMOID},
    tensor_names={
        "attn_norm": "norm",
        **_map_mamba_names("mixer"),
        **map_attention_names("mixer"),
        **map_ffn_names("", "mixer"),
        **experts.map_expert_names("mixer"),
    },
)
_LFM2 = ArchitectureMapping(
    "lfm2",
    _read_lfm2,
    required_values={Key.WINDOW: 0},
    tensor_names={
        "token_embd_norm": "norm",
        "attn_norm": "operator_norm",
        "ffn_norm": "ffn_norm",
        **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
        "exp_probs_b.bias": "mlp.expert_bias",
    },
)
MAPPINGS = {
    "granitehybrid": ArchitectureMapping(
        "granitemoehybrid",
        _read_granite4,
        renamed_keys=GRANITE_KEYS,
        tensor_names={
            **_map_mamba_names("mamba"),
            **map_ffn_names("", "shared_mlp"),
            **map_ffn_names("_shexp", "shared_mlp"),
        },
        permutes_qk=True,
    ),
    "lfm2": _LFM2,
    "lfm2moe": replace(
        _LFM2,
        model_type="lfm2_moe",
        required_values={
            Key.SCORING: experts.SIGMOID,
            "expert_weights_scale": 1,
            "expert_weights_norm": True,
        },
    ),
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": _NEMOTRON,
}
