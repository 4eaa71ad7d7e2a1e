"""A few layers of well-known models. Fewer experts and a small head leave the layers' own speed.

`python -m tools.family_shapes NAME OUT` writes one as a synthetic checkpoint.
"""

import argparse
from pathlib import Path

import torch

from tools import synthetic

_COMMON = {
    "num_hidden_layers": 2,
    "vocab_size": 4096,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "max_position_embeddings": 32768,
}
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_GEMMA4 = {
    "model_type": "gemma4_text",
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
_UNGROUPED = {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
_LARGE = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
FAMILIES: dict[str, dict] = {
    "Llama 3 8B": {"model_type": "llama", **_LARGE, "intermediate_size": 14336},
    "Mistral 7B": {"model_type": "mistral"},
    "Qwen2 7B": {
        "model_type": "qwen2",
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    },
    "Qwen3 8B": {"model_type": "qwen3", **_LARGE, "intermediate_size": 12288},
    "Phi-3 mini": {"model_type": "phi3", "num_hidden_layers": 4},
    "Gemma 3 4B": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 6,
        "sliding_window": 1024,
    },
    "Granite 3 8B": {"model_type": "granite", **_LARGE, "intermediate_size": 12800},
    "Mixtral 8x7B": {"model_type": "mixtral", "num_local_experts": 4, "num_hidden_layers": 1},
    "Qwen3 30B-A3B": {
        "model_type": "qwen3_moe",
        "head_dim": 128,
        "num_experts": 24,
        "num_hidden_layers": 8,
    },
    "OLMoE 1B-7B": {
        "model_type": "olmoe",
        "intermediate_size": 1024,
        "num_experts": 24,
        "num_hidden_layers": 6,
    },
    "gpt-oss 20B": {"model_type": "gpt_oss", "num_local_experts": 8, "num_hidden_layers": 4},
    "Qwen3-Next 80B": {"model_type": "qwen3_next", "num_experts": 32, "num_hidden_layers": 8},
    "Qwen3.5 35B-A3B": {
        "model_type": "qwen3_5_moe_text",
        "num_experts": 32,
        "num_hidden_layers": 8,
    },
    "Qwen4 35B-A3B": {
        "model_type": "qwen4_exp_text",
        "num_hidden_layers": 4,
        "num_experts": 32,
        "num_experts_per_tok": 8,
        "hc_lowrank": 256,
        "output_gate_type": "sigmoid",
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "ngram_vocab_size_base": 20000,
        "split_ngram_parts": 4,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
        },
    },
    "Qwen4, dense": {"model_type": "qwen4_text", "num_hidden_layers": 4},
    "Gemma 4 26B-A4B": {
        **_GEMMA4,
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_hidden_layers": 6,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "enable_moe_block": True,
        "num_experts": 16,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "Gemma 4 31B": {
        **_GEMMA4,
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
        "layer_types": [_SLIDING, _FULL],
    },
    "Gemma 4 E4B": {
        "model_type": "gemma4_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 7,
        "num_key_value_heads": 2,
        "layer_types": [_SLIDING] * 3 + [_FULL] + [_SLIDING] * 2 + [_FULL],
        "num_kv_shared_layers": 3,
        "vocab_size_per_layer_input": _COMMON["vocab_size"],
        "final_logit_softcapping": 30.0,
    },
    "DeepSeek V3": {"model_type": "deepseek_v3", **_UNGROUPED, "n_routed_experts": 10},
    "GLM-4.5-Air": {
        "model_type": "glm4_moe",
        **_UNGROUPED,
        "head_dim": 128,
        "attention_bias": True,
        "n_routed_experts": 16,
    },
    "GLM-4.7-Flash": {
        "model_type": "glm4_moe_lite",
        **_UNGROUPED,
        "num_hidden_layers": 4,
        "mlp_layer_types": ["sparse"] * 4,
        "n_routed_experts": 16,
    },
    "GLM-5": {"model_type": "glm_moe_dsa", **_UNGROUPED, "n_routed_experts": 10},
    "DeepSeek V4 Flash": {
        "model_type": "deepseek_v4",
        "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128],
        "num_hash_layers": 1,
        "n_routed_experts": 8,
    },
    "Nemotron 3 Nano": {
        "model_type": "nemotron_h",
        "hidden_size": 2688,
        "num_hidden_layers": 7,
        "hybrid_override_pattern": "MEM*EME",
        "num_key_value_heads": 2,
        "mamba_num_heads": 64,
        "n_routed_experts": 16,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
    },
    "Granite 4 Tiny": {
        "model_type": "granitemoehybrid",
        "hidden_size": 1536,
        "num_hidden_layers": 10,
        "layer_types": [_LINEAR] * 5 + [_FULL] + [_LINEAR] * 4,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "attention_multiplier": 1 / 128,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "intermediate_size": 512,
        "num_local_experts": 24,
        "num_experts_per_tok": 6,
    },
    "LFM2 1.2B": {
        "model_type": "lfm2",
        "hidden_size": 2048,
        "num_hidden_layers": 8,
        "full_attn_idxs": [2, 5, 7],
    },
    "LFM2 8B-A1B": {
        "model_type": "lfm2_moe",
        "num_hidden_layers": 4,
        "layer_types": ["conv", "conv", _FULL, "conv"],
        "num_dense_layers": 0,
        "num_experts": 16,
    },
    "Ministral 3 8B": {"model_type": "ministral3"},
    "Muse-Glimmer 30B": {"model_type": "muse_glimmer"},
    "ProSparse 7B": {"model_type": "llama"},
    "Bamboo 7B": {"model_type": "mistral"},
}
# transformers lacks these, so each is made as the family that it came from, and then renamed.
_SAVED_AS = {
    "ProSparse 7B": {
        "model_type": "sparsellama",
        "hidden_act": "fatrelu",
        "hidden_act_param": 0.01,
    },
    "Bamboo 7B": {"model_type": "bamboo", "hidden_act": "relu"},
}


def _get_config(family: str) -> dict:
    settings = _COMMON | FAMILIES[family]
    if (
        model_type := settings["model_type"]
    ) == "muse_glimmer":  # it has no class for its text alone
        return {"model_type": model_type, "text_config": _COMMON}
    return settings


def write_checkpoint(family: str, output_directory: Path) -> Path:
    config, shards = synthetic.make_from_config(_get_config(family))
    return synthetic.write_checkpoint(output_directory, config | _SAVED_AS.get(family, {}), shards)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=FAMILIES)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    torch.manual_seed(0)
    write_checkpoint(args.name, args.out)


if __name__ == "__main__":
    main()
