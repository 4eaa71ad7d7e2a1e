"""The threshold of probability above which a predicted expert is read."""

import numpy as np
import pytest

from flashstream.kernels.expert_table import CACHE_RECORD
from flashstream.streaming import prefetch_policy as policy


def run_passes(get_waste, missed_bytes=10**6):
    """Return the final threshold, if a pass wastes the fraction `get_waste(threshold)`."""
    state = np.zeros(1, CACHE_RECORD)[0]
    state["min_probability"] = policy.INITIAL_THRESHOLD
    for _ in range(200):
        read_bytes = int(missed_bytes * (1 + get_waste(state["min_probability"])))
        policy.adjust_threshold(state, missed_bytes, read_bytes)
    return state["min_probability"]


def test_the_threshold_converges_to_the_budget_of_waste():
    threshold = run_passes(lambda threshold: policy.WASTE_BUDGET * (1 - threshold) / 0.4)
    assert threshold == pytest.approx(0.6, abs=0.01)


def test_the_threshold_is_bounded():
    assert run_passes(lambda _: 0) == pytest.approx(policy.MIN_THRESHOLD)
    assert run_passes(lambda _: 5) == pytest.approx(policy.MAX_THRESHOLD)


def test_a_pass_with_no_miss_leaves_the_threshold():
    assert run_passes(lambda _: 0, missed_bytes=0) == policy.INITIAL_THRESHOLD
