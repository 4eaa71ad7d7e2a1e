"""Translate a GGUF file's keys to those of a config.json."""

from typing import Any

from flashstream.checkpoint.families import FAMILIES
from flashstream.checkpoint.families.rope import ORIGINAL_CONTEXT_KEY
from flashstream.checkpoint.formats.tensors import LazyTensor
from flashstream.checkpoint.gguf.header import Config, GgufHeader, Key
from flashstream.checkpoint.gguf.keys import check_unknown_keys
from flashstream.checkpoint.gguf.mappings import ArchitectureMapping, get_mapping
from flashstream.checkpoint.gguf.rope import read_rope_settings
from flashstream.errors import CheckpointError

_CONFIG_NAMES = {
    Key.FFN_LENGTH: "intermediate_size",
    Key.KV_HEAD_COUNT: "num_key_value_heads",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    Key.SLIDING_ROPE_BASE: "rope_local_base_freq",
}
_EPSILONS = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
_OLLAMA_KEYS = {  # to llama.cpp's names
    "gemma3.rope.global.freq_base": f"gemma3.{Key.ROPE_BASE}",
    "gemma3.rope.local.freq_base": f"gemma3.{Key.SLIDING_ROPE_BASE}",
}


def _check_required_values(header: GgufHeader, mapping: ArchitectureMapping) -> None:
    """Check the keys that llama.cpp applies and that the family has no setting for."""
    required: dict[str, Any] = {
        "attention.causal": True,
        "embedding_length_out": header.hidden_size,
        "rope.scaling.yarn_ext_factor": 1,
        "attention.key_length_swa": header.head_dim,
        "attention.value_length_swa": header.head_dim,
        "rope.dimension_count_swa": header.head_dim,
        Key.GROUP_COUNT: min(header.get_int(Key.GROUP_COUNT, minimum=0), 1),
    }
    if not FAMILIES[mapping.model_type].partial_rotary:
        required[Key.ROTARY_DIM] = header.head_dim
    for name, expected in (required | mapping.required_values).items():
        if name not in (*mapping.custom_keys, *mapping.renamed_keys):
            header.require_value(name, expected)


def _read_common_settings(header: GgufHeader, mapping: ArchitectureMapping) -> Config:
    rope = read_rope_settings(header)
    return {
        "model_type": mapping.model_type,
        "num_hidden_layers": header.layer_count,
        "max_position_embeddings": header.max_context,
        "hidden_size": header.hidden_size,
        "vocab_size": header.vocab_size,
        "num_attention_heads": header.head_count,
        "num_key_value_heads": header.head_count,
        "head_dim": header.head_dim,
        "sliding_window": None,
        # The 0.5 keeps truncation from losing a dimension.
        "partial_rotary_factor": (header.get_int(Key.ROTARY_DIM, header.head_dim) + 0.5)
        / header.head_dim,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": header.has_layer_tensor("attn_output.bias"),
        "mlp_bias": header.has_layer_tensor("ffn_down.bias"),
        "rms_norm_eps": header.get_float(next(filter(header.get, _EPSILONS), _EPSILONS[0])),
        "attention_multiplier": header.head_dim**-0.5,
        "rope_scaling": rope,
        ORIGINAL_CONTEXT_KEY: rope[ORIGINAL_CONTEXT_KEY],
        "norm_topk_prob": True,
    }


def _read_renamed_settings(header: GgufHeader, mapping: ArchitectureMapping) -> Config:
    return {
        name: value
        for key, name in (_CONFIG_NAMES | mapping.renamed_keys).items()
        if key not in mapping.custom_keys and (value := header.get_uniform_value(key))
    }


def _rename_ollama_keys(keys: dict[str, Any], origin: str) -> dict[str, Any]:
    for alias, name in _OLLAMA_KEYS.items():
        if alias in keys and keys.get(name, keys[alias]) != keys[alias]:
            raise CheckpointError(f"{origin} has different values for {alias} and {name}")
    return {_OLLAMA_KEYS.get(name, name): value for name, value in keys.items()}


def build_config(keys: dict[str, Any], tensors: dict[str, LazyTensor], origin: str) -> Config:
    keys = _rename_ollama_keys(keys, origin)
    mapping = get_mapping(keys, origin)
    header = GgufHeader(keys, tensors, origin)
    _check_required_values(header, mapping)
    config = _read_common_settings(header, mapping) | _read_renamed_settings(header, mapping)
    config |= mapping.read_settings(header)
    check_unknown_keys(keys, {*header.values.read_names, *mapping.custom_keys}, origin)
    return config
