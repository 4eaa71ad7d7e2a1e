"""Cache-aware routing: how far the router's choice may change in order to read fewer experts.

A missing expert is replaced by a cached one with a similar score, and is skipped if it would
contribute little. The tolerance sets both: it is the fraction of all uses that count as little.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flashstream.store.shard import Shard

MARGIN_PER_TOLERANCE = 0.4  # in router logits
MAX_SKIPPING_TOKENS = 16  # a longer pass reads most experts anyway, and stays exact
EXACT_PREFIX_TOKENS = 16  # every later token attends to these, so their errors would propagate


class RouterBias(NamedTuple):
    bonuses: np.ndarray  # [token, expert]: added to the scores, for selection only
    min_weights: np.ndarray  # [token, expert]: a selected expert with less weight is skipped


class SkipRule(NamedTuple):
    """The routing rule of one layer."""

    margin: float  # how far a cached expert may score below the one that it replaces
    min_weights: np.ndarray  # [expert]: applies only while it is missing

    def compute_bias(self, is_cached: np.ndarray) -> RouterBias:
        return RouterBias(is_cached * np.float32(self.margin), ~is_cached * self.min_weights)


def find_skipped_experts(weights: np.ndarray, min_weights: np.ndarray) -> np.ndarray:
    """Return a mask like `weights`, which is [..., rank]. The top expert is never skipped."""
    is_skipped = weights < min_weights
    is_skipped[..., 0] = False
    return is_skipped


@dataclass
class ExpertContributions:
    """A use of an expert contributes about its router weight times its entry in `sizes`."""

    sizes: np.ndarray  # [routed layer, expert]: its output's norm, over the hidden state's
    quantiles: np.ndarray  # of the contributions, evenly spaced from 0 to 1

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"sizes": self.sizes, "quantiles": self.quantiles}

    @classmethod
    def read(cls, shard: Shard, layer_count: int) -> "ExpertContributions":
        sizes = shard.read_floats("sizes").reshape(layer_count, -1)
        return cls(sizes, shard.read_floats("quantiles"))

    def compute_skip_rules(self, tolerance: float) -> list[SkipRule]:
        """Return one rule for each routed layer."""
        threshold = np.interp(tolerance, np.linspace(0, 1, len(self.quantiles)), self.quantiles)
        # A replacement's error grows with the square of the sizes, which peak in the first layers.
        scales = np.minimum(np.median(self.sizes) / np.median(self.sizes, 1), 1) ** 2
        return [
            SkipRule(MARGIN_PER_TOLERANCE * tolerance * scale, threshold / sizes)
            for scale, sizes in zip(scales.tolist(), self.sizes, strict=True)
        ]


def choose_tolerance(trials: list[dict[str, Any]], cached_fraction: float, max_kl: float) -> float:
    """Return the largest tolerance within `max_kl`, interpolated from calibration's `trials`.

    In their stored keys, "share" is the cached fraction and "leeway" the tolerance.
    """
    bounds = {(trial["share"], trial["leeway"]): trial["kl_bound"] for trial in trials}
    fractions, tolerances = (sorted({*values}) for values in zip(*bounds, strict=True))
    curves = ([bounds[fraction, tolerance] for fraction in fractions] for tolerance in tolerances)
    kls = [np.interp(cached_fraction, fractions, curve) for curve in curves]
    costs = np.maximum.accumulate(np.maximum(kls, 1e-12))
    if cached_fraction >= 1 or max_kl < costs[0]:
        return 0.0
    return float(np.exp(np.interp(np.log(max_kl), np.log(costs), np.log(tolerances))))
