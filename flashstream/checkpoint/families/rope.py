"""Read RoPE's settings from `rope_parameters`, or from the legacy `rope_scaling`."""

import math
from typing import Any

from flashstream.architecture import Rope
from flashstream.checkpoint.settings import Settings

ORIGINAL_CONTEXT_KEY = "original_max_position_embeddings"


def compute_yarn_scale(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def read_rope(outer: Settings, section: Settings, head_dim: int, max_context: int) -> Rope:
    """Read the RoPE `section` of the config `outer`, from which it inherits some keys."""
    outer_values = {key: outer.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    values = outer_values | section.values
    # Only for the original context length does `outer` take precedence.
    section_context = section.get(ORIGINAL_CONTEXT_KEY)
    values[ORIGINAL_CONTEXT_KEY] = outer.get(ORIGINAL_CONTEXT_KEY, section_context)
    config = Settings(values, outer.origin)
    for key, value in section.values.items():
        config.reject_if(isinstance(value, dict), key)  # a section for each layer type
    rope_type = str(section.get("rope_type", section.get("type", "default")))
    outer.require_value("rope_interleaved", False)
    section.require_value("rope_interleaved", False)
    rotary_dim = int(head_dim * config.get_float("partial_rotary_factor", 1))
    theta = config.get_float("rope_theta", 10000)
    rope: dict[str, Any] = {"rope_type": rope_type, "rope_theta": theta}
    if rope_type == "proportional":  # the frequencies are those of a full head, and some are zero
        rope |= {"turning_pairs": rotary_dim // 2, "factor": config.get_float("factor", 1)}
        return Rope(head_dim - head_dim % 2, rope)
    key = "partial_rotary_factor" if rotary_dim != head_dim else "head_dim"
    config.reject_if(rotary_dim % 2 or not 0 < rotary_dim <= head_dim, key, rotary_dim)
    if rope_type == "linear":
        rope["factor"] = config.get_float("factor")
    elif rope_type == "llama3":
        for key in ("factor", "low_freq_factor", "high_freq_factor"):
            rope[key] = config.get_float(key)
        rope[ORIGINAL_CONTEXT_KEY] = config.get_float(ORIGINAL_CONTEXT_KEY, max_context)
    elif rope_type in ("yarn", "longrope"):
        rope[ORIGINAL_CONTEXT_KEY] = config.get_int(ORIGINAL_CONTEXT_KEY, max_context, minimum=2)
        factor = config.get_float("factor", max_context / rope[ORIGINAL_CONTEXT_KEY])
        if rope_type == "yarn":
            config.reject_if(theta == 1, "rope_theta")
            rope |= {
                "factor": factor,
                "beta_fast": config.get_float("beta_fast", 32),
                "beta_slow": config.get_float("beta_slow", 1),
                "truncate": config.get_bool("truncate", "truncate" not in section.null_keys),
            }
            scale = compute_yarn_scale(factor)
            if config.get("mscale") and config.get("mscale_all_dim"):
                scale = compute_yarn_scale(factor, config.get_float("mscale"))
                scale /= compute_yarn_scale(factor, config.get_float("mscale_all_dim"))
        else:
            scale = math.sqrt(1 + math.log(max(factor, 1)) / math.log(rope[ORIGINAL_CONTEXT_KEY]))
            for key in ("short_factor", "long_factor"):
                rope[key] = config.get_floats(key, rotary_dim // 2)
        rope["attention_factor"] = config.get_float("attention_factor", scale)
    else:
        config.reject_if(rope_type != "default", "rope_type", rope_type)
    return Rope(rotary_dim, rope)
