"""Estimate the expert cache's miss rate from real models' traces and a model's earlier runs."""

import math
from typing import NamedTuple

import numpy as np

from flashstream.architecture import Router

# Miss rates at these cached fractions, by the fraction of experts that a token uses: the smaller
# that is, the more a model reuses its experts. docs/benchmarks.md has the traces.
CACHED_FRACTIONS = (0, 0.0625, 0.125, 0.25, 0.375, 0.5, 0.75, 1)
MISS_RATES = {
    1 / 16: (1, 0.52, 0.37, 0.195, 0.104, 0.059, 0.031, 0),  # Qwen3-30B and Kimi-Linear, averaged
    1 / 8: (1, 0.70, 0.55, 0.38, 0.26, 0.17, 0.04, 0),  # OLMoE
    1 / 4: (1, 0.83, 0.72, 0.52, 0.36, 0.22, 0.056, 0),  # Granite 1B
}


class MeasuredMissRate(NamedTuple):
    """The decode miss rate of an earlier run."""

    cached_fraction: float
    miss_rate: float


def _interpolate_traces(router: Router, cached_fraction: float) -> float:
    rates = [np.interp(cached_fraction, CACHED_FRACTIONS, curve) for curve in MISS_RATES.values()]
    active_fraction = router.top_k / router.expert_count
    return float(np.interp(math.log(active_fraction), np.log([*MISS_RATES]), rates))


def estimate_miss_rate(
    router: Router, cached_fraction: float, measured: MeasuredMissRate | None
) -> float:
    """Evaluate the traces' curve, raised to the power that makes it pass through `measured`."""
    rate = _interpolate_traces(router, cached_fraction)
    expected = _interpolate_traces(router, measured.cached_fraction) if measured else 0
    if measured and 0 < measured.miss_rate < 1 and 0 < expected < 1:
        return float(rate ** (math.log(measured.miss_rate) / math.log(expected)))
    return rate
