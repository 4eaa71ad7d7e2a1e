"""Read RoPE's settings from a GGUF file's keys and frequency tensors."""

from flashstream.checkpoint.families.rope import ORIGINAL_CONTEXT_KEY, compute_yarn_scale
from flashstream.checkpoint.gguf.header import Config, GgufHeader, Key

FREQUENCIES_TENSOR = "rope_freqs.weight"
ROPE_TENSORS = (FREQUENCIES_TENSOR, "rope_factors_short.weight", "rope_factors_long.weight")
_CONFIG_NAMES = {
    "original_context_length": ORIGINAL_CONTEXT_KEY,
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
    "yarn_attn_factor": "attention_factor",
}


def read_rope_scaling(header: GgufHeader) -> tuple[str, float]:
    """Return the `rope_type` and the scaling factor."""
    key = "rope.scaling.factor" if "rope.scaling.factor" in header else "rope.scale_linear"
    rope_type = header.get("rope.scaling.type", "linear")
    factor = header.get_float(key) if header.get(key) and rope_type != "none" else 1
    if rope_type in ("none", "linear"):
        rope_type = "default" if factor == 1 else "linear"
    return rope_type, factor


def read_rope_settings(header: GgufHeader) -> Config:
    rope = {name: header.get(f"rope.scaling.{key}") for key, name in _CONFIG_NAMES.items()}
    if rope["truncate"] is None:  # null would mean false
        del rope["truncate"]
    rope_type, factor = read_rope_scaling(header)
    rope |= {"rope_type": rope_type, "factor": factor, "rope_theta": read_rope_base(header)}
    attention_factor = header.get_float(Key.ATTENTION_FACTOR, 1)
    common, short, long = (
        (header.read_vector(name) * factor).tolist() if name in header.tensors else None
        for name in ROPE_TENSORS
    )
    if common:  # Llama 3's scaling, which is LongRoPE with equal short and long factors
        rope[ORIGINAL_CONTEXT_KEY] = header.max_context
    if common or short or long:
        header.reject_if(rope_type not in ("default", "linear", "longrope"), "rope.scaling.type")
        rope |= {"short_factor": common or short, "long_factor": common or long}
        rope |= {"rope_type": "longrope", "attention_factor": attention_factor}
    elif rope_type == "yarn" and attention_factor != 1:
        rope["attention_factor"] = attention_factor * compute_yarn_scale(factor)
    else:
        header.require_value(Key.ATTENTION_FACTOR, 1)
    return rope


def read_rope_base(header: GgufHeader, key: str = Key.ROPE_BASE) -> float:
    return header.get_float(key, 10000)


def read_log_multiplier(header: GgufHeader) -> float:
    """Return YaRN's `mscale_all_dim`, in a unit that varies by architecture, or 0."""
    if not header.get(key := "rope.scaling.yarn_log_multiplier"):
        return 0
    header.require_value(Key.ATTENTION_FACTOR, 1)
    return header.get_float(key)


def require_one_base(header: GgufHeader) -> None:
    header.require_value(Key.SLIDING_ROPE_BASE, read_rope_base(header))
