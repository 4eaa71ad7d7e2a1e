"""The keys and tensors of mixtures with DeepSeek V3's router."""

from flashstream.checkpoint.gguf.header import Config, GgufHeader, Key
from flashstream.checkpoint.gguf.tensor_names import NameMap, map_ffn_names

SOFTMAX, SIGMOID, SQRT_SOFTPLUS = 1, 2, 4  # the values of Key.SCORING


def read_router_settings(header: GgufHeader) -> Config:
    """Set every router key, as llama.cpp's defaults differ from the families'."""
    group_count = header.get_int(Key.GROUP_COUNT, minimum=0)
    return {
        "n_group": max(group_count, 1),
        "topk_group": header.get_int("expert_group_used_count") if group_count > 1 else 1,
        "norm_topk_prob": header.get_bool("expert_weights_norm", False),
        "routed_scaling_factor": header.get("expert_weights_scale") or 1,
        "n_shared_experts": header.get_int("expert_shared_count", minimum=0),
        "first_k_dense_replace": header.get_int("leading_dense_block_count", minimum=0),
    }


def map_expert_names(module: str) -> NameMap:
    return {
        "ffn_gate_inp": f"{module}.gate",
        "exp_probs_b.bias": f"{module}.gate.e_score_correction_bias",
        **map_ffn_names("_exps", f"{module}.experts"),
        **map_ffn_names("_shexp", f"{module}.shared_experts"),
    }
