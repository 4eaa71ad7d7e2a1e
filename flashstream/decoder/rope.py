"""The angles of rotary position embeddings (RoPE)."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from flashstream.architecture import Rope

_BLOCK_POSITIONS = 32


def _compute_yarn_ramp(rope: Mapping[str, Any], size: int) -> np.ndarray:
    """Return 1 for the high-frequency pairs that are extrapolated, 0 for the interpolated ones."""
    context, log_theta = rope["original_max_position_embeddings"], math.log(rope["rope_theta"])
    low, high = (
        size / 2 * math.log(context / (2 * math.pi * rope[beta])) / log_theta
        for beta in ("beta_fast", "beta_slow")
    )
    if rope["truncate"]:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    return 1 - np.clip((np.arange(size // 2) - low) / (high - low or 1e-3), 0, 1)


def compute_frequencies(rope: Mapping[str, Any], size: int, is_long: bool) -> np.ndarray:
    """Return one for each pair of `size` dimensions. Only LongRoPE depends on `is_long`."""
    base, kind = 1 / rope["rope_theta"] ** (np.arange(0, size, 2) / size), rope["rope_type"]
    if kind == "default":
        return base
    if kind == "proportional":  # only the pairs of the highest frequencies rotate
        return np.where(np.arange(size // 2) < rope["turning_pairs"], base / rope["factor"], 0)
    if kind == "longrope":
        return base / np.array(rope["long_factor" if is_long else "short_factor"])
    ramp: Any = 0
    if kind == "llama3":
        rotations = rope["original_max_position_embeddings"] * base / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        ramp = np.clip((rotations - low) / max(high - low, 1e-9), 0, 1)
    elif kind == "yarn":
        ramp = _compute_yarn_ramp(rope, size)
    return base * (ramp + (1 - ramp) / rope["factor"])


class RotaryEmbedding:
    def __init__(self, rope: Rope) -> None:
        variants = [compute_frequencies(rope.parameters, rope.rotary_dim, n) for n in (False, True)]
        self.frequencies = np.array(variants)
        self.scale = rope.parameters.get("attention_factor", 1.0)
        self._block_key, self._block = (0, -1), np.empty(0, np.float32)

    def compute_cos_sin(self, positions: np.ndarray, is_long: int | list[int]) -> np.ndarray:
        """Return float32 [position, cosines then sines]. `is_long` is 0 or 1, or one for each."""
        angles = positions[:, None] * self.frequencies[is_long]
        return (np.hstack([np.cos(angles), np.sin(angles)]) * self.scale).astype(np.float32)

    def get_token_cos_sin(self, position: int, is_long: int) -> np.ndarray:
        """As `compute_cos_sin`, for one token. Computing the next ones too costs little more."""
        start = position - position % _BLOCK_POSITIONS
        if (start, is_long) != self._block_key:
            block = self.compute_cos_sin(np.arange(start, start + _BLOCK_POSITIONS), is_long)
            self._block_key, self._block = (start, is_long), block
        return self._block[position - start]
