"""`ExpertCache` alone, with no model: allocation, eviction and the consistency of its arrays."""

import numpy as np
import pytest

from flashstream.kernels.cpu.cache.eviction import DISTANCE_DISCOUNT
from flashstream.kernels.cpu.runtime.library import KernelLibrary
from flashstream.kernels.expert_table import (
    EMPTY,
    FAST_DECAY,
    FAST_WEIGHT,
    LOADED,
    NON_EXPERT,
    NOT_LOADED,
    SLOW_DECAY,
)
from flashstream.streaming.expert_cache import ExpertCache
from flashstream.systems import machine


@pytest.fixture(scope="module")
def kernels():
    return KernelLibrary(machine.get_kernel_directory(), [], print)


@pytest.fixture
def cache(kernels):
    """A full cache: slots 0 to 2 hold experts 0 to 2, of which expert 1 has the lowest score."""
    cache = ExpertCache(kernels, [6], [(1, 3)])
    cache.seed_scores(np.array([2, 1, 3, 4, 5, 6]))
    for expert in range(3):
        assert cache.allocate_slot(expert, 1) == expert
        cache.set_load_state(expert, LOADED)
    return cache


def test_allocation_evicts_the_lowest_score(cache):
    assert cache.allocate_slot(4, 1) == 1
    assert cache.expert_of.tolist() == [0, 4, 2]
    assert cache.slot_of.tolist() == [0, -1, 2, -1, 1, -1]
    assert cache.load_state[:3].tolist() == [LOADED, NOT_LOADED, LOADED]


@pytest.mark.parametrize("current_layer", range(4))
def test_of_similar_scores_the_furthest_layer_is_evicted(kernels, current_layer):
    cache = ExpertCache(kernels, [9] * 4, [(1, 32)], 4)
    cache.seed_scores(np.tile([1, *[50] * 8], 4))
    for expert in np.arange(36).reshape(4, 9)[:, :8].ravel().tolist():
        cache.allocate_slot(expert, 1)
    cache.resolve_experts(current_layer, np.array([[8]]))
    cache.score[9 * current_layer] = 1.05
    assert cache.allocate_slot(9 * current_layer + 8, 1) == 8 * current_layer


def test_a_slot_is_evictable_only_after_its_last_unpin(cache):
    for slot in (0, 1, 1, 2):
        cache.pin_slot(slot)
    cache.unpin_slot(1)
    assert cache.allocate_slot(4, 1, force=True) == -1
    cache.unpin_slot(1)
    assert cache.allocate_slot(4, 1) == 1


def test_an_in_use_expert_is_evicted_only_by_force(cache):
    assert cache.resolve_experts(0, np.array([[0, 1, 2, 5]])) == [5]
    assert cache.allocate_slot(5, 1) == -1
    assert cache.allocate_slot(5, 1, force=True) == 1


def test_a_non_expert_keeps_its_slot_until_freed(cache):
    slots = [cache.allocate_slot(NON_EXPERT, 1, force=True) for _ in range(4)]
    assert slots == [1, 0, 2, -1]
    cache.free_slots(range(2, 3))
    assert cache.allocate_slot(3, 1) == 2


def test_allocation_takes_the_first_pool_that_fits(kernels):
    cache = ExpertCache(kernels, [4], [(10, 1), (20, 2)])
    assert [cache.allocate_slot(0, 21), cache.allocate_slot(0, 11)] == [-1, 1]
    assert [cache.allocate_slot(1, 10), cache.allocate_slot(2, 10)] == [0, 0]
    cache.pin_slot(0)
    assert cache.allocate_slot(3, 10) == 2


def test_a_resized_pool_frees_and_regains_its_last_slots(cache):
    assert cache.resize_pool(0, 1) == range(1, 3)
    assert cache.expert_of.tolist() == [0, EMPTY, EMPTY]
    assert cache.allocate_slot(3, 1) == 0
    assert not cache.resize_pool(0, 3)
    assert [cache.allocate_slot(expert, 1) for expert in (4, 5)] == [1, 2]


def test_miss_count_matches_an_exhaustive_search(kernels):
    """The cache ranks its candidates in batches, and the reference scans at every miss."""
    layer_count, expert_count, slot_count, rng = 4, 64, 96, np.random.default_rng(0)
    cache = ExpertCache(kernels, [expert_count] * layer_count, [(1, slot_count)], layer_count)
    counts = np.zeros((layer_count, expert_count, 2))
    is_cached = np.zeros((layer_count, expert_count), bool)
    popularity, actual, expected = rng.dirichlet([0.5] * expert_count, layer_count), 0, 0
    for layer in [*range(layer_count)] * 300:
        experts = rng.choice(expert_count, 4, replace=False, p=popularity[layer])
        for expert in cache.resolve_experts(layer, experts[None]):
            assert cache.allocate_slot(layer * expert_count + expert, 1) >= 0
            cache.set_load_state(layer * expert_count + expert, LOADED)
            actual += 1
        counts[layer] *= SLOW_DECAY, FAST_DECAY
        counts[layer, experts] += 1
        expected += np.count_nonzero(~is_cached[layer, experts])
        is_cached[layer, experts] = True
        scores = np.where(is_cached, counts @ (1, FAST_WEIGHT), np.inf)
        distances = (np.arange(scores.size) - (layer + 1) * expert_count) % scores.size
        scores *= 1 - DISTANCE_DISCOUNT * distances.reshape(scores.shape) / scores.size
        scores[layer, experts] = np.inf
        is_cached.flat[scores.argsort(None)[: max(is_cached.sum() - slot_count, 0)]] = False
    assert expected > 4 * slot_count
    assert actual == pytest.approx(expected, rel=0.02)
    np.testing.assert_allclose(cache.score, (counts @ (1, FAST_WEIGHT)).ravel(), 1e-4, 1e-6)
    np.testing.assert_array_equal(cache.slot_of[cache.expert_of], range(slot_count))
    assert np.count_nonzero(cache.slot_of >= 0) == np.count_nonzero(cache.load_state) == slot_count
