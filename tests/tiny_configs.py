"""The settings of tiny models: for each, a `model_type` and what differs from its defaults."""

VOCAB_SIZE = 307
COMMON = {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
_LLAMA = {
    "hidden_size": 72,
    "intermediate_size": 300,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_OPT = {
    "hidden_size": 64,
    "ffn_dim": 520,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 300.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 200.0,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.3, 2.0],
    "long_factor": [1.5, 4.0, 9.0],
}
_EXPERTS = {**_LLAMA, "intermediate_size": 44, "num_experts_per_tok": 3}
_HYBRID = {
    **_LLAMA,
    "head_dim": 24,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_HYBRID_EXPERTS = {
    **_HYBRID,
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 44,
    "shared_expert_intermediate_size": 52,
}

MODELS = {
    "llama": ("llama", _LLAMA),
    "llama-wide": (
        "llama",
        {
            **_LLAMA,
            "hidden_size": 576,
            "head_dim": 80,
            "num_hidden_layers": 2,
            "tie_word_embeddings": True,
            "rope_parameters": _LLAMA3,
        },
    ),
    "llama-biased": (
        "llama",
        {
            **_LLAMA,
            "attention_bias": True,
            "mlp_bias": True,
            "num_key_value_heads": 6,
            "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 1000.0},
        },
    ),
    "llama-relu": ("llama", {**_LLAMA, "hidden_act": "relu"}),
    "arcee": ("arcee", _LLAMA),
    "granitemoe": (
        "granitemoe",
        {
            **_LLAMA,
            "intermediate_size": 44,
            "num_local_experts": 10,
            "num_experts_per_tok": 4,
            "attention_multiplier": 0.2,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.6,
            "logits_scaling": 0.7,
            "tie_word_embeddings": True,
        },
    ),
    "opt": ("opt", _OPT),
    "opt-post-norm": ("opt", {**_OPT, "do_layer_norm_before": False, "word_embed_proj_dim": 40}),
    "gpt2": ("gpt2", {"n_embd": 80, "n_layer": 2, "n_head": 4, "n_positions": 256}),
    "mistral": ("mistral", {**_LLAMA, "sliding_window": 21}),
    "qwen2": (
        "qwen2",
        {
            **_LLAMA,
            "use_sliding_window": True,
            "sliding_window": 40,
            "max_window_layers": 1,
        },
    ),
    "qwen3": ("qwen3", {**_LLAMA, "head_dim": 20, "rope_parameters": _YARN}),
    "phi3": (
        "phi3",
        {
            **_LLAMA,
            "original_max_position_embeddings": 48,
            "rope_parameters": _LONGROPE,
        },
    ),
    "gemma3": (
        "gemma3_text",
        {
            **_LLAMA,
            "head_dim": 24,
            "query_pre_attn_scalar": 40,
            "sliding_window": 9,
            "sliding_window_pattern": 3,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "rope_theta": 5000.0,
            "rope_local_base_freq": 100.0,
        },
    ),
    "granite": (
        "granite",
        {
            **_LLAMA,
            "attention_multiplier": 0.2,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.6,
            "logits_scaling": 0.7,
        },
    ),
    "mixtral": ("mixtral", {**_EXPERTS, "num_local_experts": 6, "sliding_window": 33}),
    "qwen3-moe": (
        "qwen3_moe",
        {
            **_EXPERTS,
            "num_experts": 9,
            "moe_intermediate_size": 36,
            "norm_topk_prob": True,
        },
    ),
    "olmoe": ("olmoe", {**_EXPERTS, "num_experts": 7}),
    "gpt-oss": (
        "gpt_oss",
        {
            **_EXPERTS,
            "hidden_size": 96,
            "intermediate_size": 64,
            "head_dim": 16,
            "num_local_experts": 6,
            "sliding_window": 10,
            "rope_parameters": {**_YARN, "truncate": False},
        },
    ),
    "qwen3-next": ("qwen3_next", _HYBRID_EXPERTS),
    "qwen3.5-moe": ("qwen3_5_moe_text", _HYBRID_EXPERTS),
    "qwen3.5": ("qwen3_5_text", _HYBRID),
    # Layers 1 and 5 have experts.
    "qwen3-moe-dense-layers": (
        "qwen3_moe",
        {
            **_LLAMA,
            "num_hidden_layers": 6,
            "decoder_sparse_step": 2,
            "mlp_only_layers": [3],
            "num_experts": 9,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 36,
        },
    ),
    "qwen3-next-dense-layers": (
        "qwen3_next",
        {
            **_HYBRID_EXPERTS,
            "num_hidden_layers": 4,
            "mlp_only_layers": [0, 3],
        },
    ),
}

_ALIGNED = {**_LLAMA, "hidden_size": 96, "max_position_embeddings": 2048}
_SIGMOID = {
    **_ALIGNED,
    "moe_intermediate_size": 64,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
}
_LATENT = {
    **_SIGMOID,
    "num_attention_heads": 7,
    "num_key_value_heads": 7,
    "q_lora_rank": 40,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
_INDEXED = {**_LATENT, "index_topk": 20, "index_head_dim": 32, "index_n_heads": 16}
_GEMMA4 = {
    **_ALIGNED,
    "head_dim": 16,
    "global_head_dim": 48,
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
_QWEN4 = {
    **_HYBRID,
    **_ALIGNED,
    "num_hidden_layers": 4,
    "head_dim": 32,
    "hc_count": 3,
    "hc_lowrank": 32,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 300.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    },
}
_QWEN4_EXPERTS = {
    **_HYBRID_EXPERTS,
    **_QWEN4,
    "output_gate_type": "sigmoid",
    "ple_layer_ids": [3],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 500,
    "split_ngram_parts": 4,
}
_LFM2 = {**_ALIGNED, "layer_types": ["conv", "full_attention", "conv"]}
_GRANITE4 = {
    **_ALIGNED,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "mamba_n_heads": 6,
    "mamba_d_state": 16,
    "intermediate_size": 64,
    "shared_intermediate_size": 96,
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.7,
}

# Windows and indexers' budgets are all well under the 75 tokens that most tests use.
NEWER_MODELS = {
    "qwen4": ("qwen4_text", _QWEN4),
    "qwen4-moe": ("qwen4_moe_text", _QWEN4_EXPERTS),
    "qwen4-exp": ("qwen4_exp_text", {**_QWEN4_EXPERTS, "ple_layer_ids": [1, 3]}),
    "gemma4-moe": (
        "gemma4_text",
        {
            **_GEMMA4,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 3,
            "moe_intermediate_size": 64,
        },
    ),
    "gemma4-e": (
        "gemma4_text",
        {
            **_GEMMA4,
            "num_hidden_layers": 6,
            "layer_types": _GEMMA4["layer_types"] * 2,
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": VOCAB_SIZE,
        },
    ),
    "gemma4-unified": (
        "gemma4_unified",
        {**_GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        {**_LATENT, "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 0.5}},
    ),
    "moonlight": (
        "deepseek_v3",
        {**_LATENT, "q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    ),
    "kimi-k2.5": ("kimi_k25", {**_LATENT, "model_type": "kimi_k2", "n_group": 1, "topk_group": 1}),
    "deepseek-v3.2": (
        "deepseek_v32",
        {**_INDEXED, "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "glm4-moe": (
        "glm4_moe",
        {**_SIGMOID, "head_dim": 32, "use_qk_norm": True, "attention_bias": True},
    ),
    "glm4-moe-lite": ("glm4_moe_lite", {**_LATENT, "n_group": 1, "topk_group": 1}),
    "glm5": ("glm_moe_dsa", {**_INDEXED, "indexer_types": ["full", "full", "shared"]}),
    "deepseek-v4": (
        "deepseek_v4",
        {
            "hidden_size": 96,
            "max_position_embeddings": 2048,
            "num_hidden_layers": 3,
            "layer_types": [
                "sliding_attention",
                "compressed_sparse_attention",
                "heavily_compressed_attention",
            ],
            "mlp_layer_types": ["hash_moe", "hash_moe", "moe"],
            "compress_rates": {
                "compressed_sparse_attention": 4,
                "heavily_compressed_attention": 16,
            },
            "sliding_window": 11,
            "num_attention_heads": 8,
            "head_dim": 64,
            "partial_rotary_factor": 0.25,
            "rope_parameters": _YARN,
            "q_lora_rank": 32,
            "o_groups": 2,
            "o_lora_rank": 32,
            "index_n_heads": 16,
            "index_head_dim": 32,
            "index_topk": 6,
            "moe_intermediate_size": 64,
            "n_routed_experts": 8,
            "num_experts_per_tok": 3,
            "swiglu_limit": 1.5,
        },
    ),
    "nemotron-h": (
        "nemotron_h",
        {
            **_SIGMOID,
            "num_hidden_layers": 6,
            "hybrid_override_pattern": "ME*-ME",
            "head_dim": 16,
            "mamba_num_heads": 6,
            "mamba_head_dim": 32,
            "n_groups": 2,
            "ssm_state_size": 16,
            "moe_shared_expert_intermediate_size": 96,
        },
    ),
    "granite4": ("granitemoehybrid", {**_GRANITE4, "num_experts_per_tok": 3}),
    "granite4-dense": (
        "granitemoehybrid",
        {**_GRANITE4, "num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "lfm2": ("lfm2", _LFM2),
    "lfm2-moe": (
        "lfm2_moe",
        {**_LFM2, "num_dense_layers": 1, "num_experts": 8, "moe_intermediate_size": 64},
    ),
    "ministral3": (
        "ministral3",
        {
            **_ALIGNED,
            "head_dim": 16,
            "rope_parameters": {
                **_YARN,
                "original_max_position_embeddings": 16,
                "llama_4_scaling_beta": 0.4,
            },
        },
    ),
    "muse-glimmer": (
        "muse_glimmer",
        {**_ALIGNED, "head_dim": 32, "sliding_window": 12, "output_multiplier": 0.9},
    ),
}
MODELS |= NEWER_MODELS
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
# For the models that are built with their vision encoder: the settings beside `text_config`.
MULTIMODAL_SETTINGS = {
    "muse_glimmer": {"vision_config": _VISION, "out_hidden_size": 128, "projector_hidden_size": 32},
    "kimi_k25": {
        "vision_config": {**_VISION, "pos_emb_height": 2, "pos_emb_width": 2},
        "projection_hidden_size": 32,
        "tie_word_embeddings": False,
    },
    "gemma4_unified": {
        "vision_config": {
            "patch_size": 2,
            "mm_embed_dim": 32,
            "mm_posemb_size": 4,
            "output_proj_dims": 32,
        },
        "audio_config": {"audio_embed_dim": 32},
    },
}
