"""The order in which the compiled queue reads experts, and what it does when a read goes wrong."""

import errno
import os
import shutil
from unittest import mock

import numpy as np
import pytest
import tiny
from shuffled_drive import ShuffledDrive

import flashstream
from flashstream.errors import StoreError
from flashstream.kernels.expert_table import LOADED, NOT_LOADED, UP_LOADED
from flashstream.streaming import reader

LAYER_COUNT, EXPERT_COUNT = 4, 12
TOKENS = tiny.make_tokens(12)


@pytest.fixture
def large_experts(store):
    """An expert is larger than the smallest window, so only part of one is in flight."""
    shape = {"num_local_experts": EXPERT_COUNT, "num_hidden_layers": LAYER_COUNT}
    return store("granitemoe", "none", intermediate_size=4096, **shape)


class Harness:
    """A streamed model whose drive completes one request for each `step`."""

    def __init__(self, root, fraction=0.6, **options):
        with mock.patch.object(reader, "open_drive", ShuffledDrive):
            self.model = tiny.load_streamed(root, fraction, draft=False, **options)
        ram = self.model.decoder.weights.cache
        self.cache, self.queue = ram.experts, ram.reads
        self.drive = self.queue.drives.drives[0]
        self.chunk_bytes = self.model.decoder.weights.experts.blocks[0].nbytes

    def predict(self, layer, probabilities):
        values = np.zeros(EXPERT_COUNT)
        values[[*probabilities]] = [*probabilities.values()]
        self.cache.set_predictions(layer, values)

    def step(self):
        """Complete the oldest request, and submit what follows."""
        oldest = next(iter(self.drive.in_flight.values()), None)
        self.drive.completion_probability, self.drive.is_delayed = 1, lambda r: r is not oldest
        self.queue.drives.records["recent_ticks"] = 1e18  # keeps the window at its smallest
        self.queue.poll()

    def drain(self):
        self.step()
        while self.drive.in_flight:
            self.step()

    def list_reads(self):
        """Return the (layer, expert) of the requests so far, without consecutive repeats."""
        reads = [(r.file_index, r.offset // self.chunk_bytes) for r in self.drive.submitted]
        return [read for index, read in enumerate(reads) if [read] != reads[index - 1 : index]]


@pytest.fixture
def harness(large_experts, monkeypatch, tmp_path):
    monkeypatch.setattr("flashstream.systems.machine.get_usage_directory", lambda: tmp_path)
    harness = Harness(large_experts, threads=1)
    with harness.model:
        yield harness


def test_predictions_are_read_by_deadline_and_probability(harness):
    harness.predict(3, {0: 0.99, 1: 0.7})
    harness.predict(1, {4: 0.7, 5: 0.99, 6: 0.01})
    harness.drain()
    assert harness.list_reads()[0] == (1, 5) and harness.list_reads()[-1] == (3, 1)
    assert sorted(harness.list_reads()) == [(1, 4), (1, 5), (3, 0), (3, 1)]
    assert np.count_nonzero(harness.cache.load_state == LOADED) == 4


def test_a_demand_overtakes_a_prediction_that_then_resumes(harness):
    harness.predict(2, {7: 0.99})
    harness.step()
    assert harness.cache.resolve_experts(1, np.array([[3]])) == [3]
    harness.drain()
    assert harness.list_reads() == [(2, 7), (1, 3), (2, 7)]
    assert sum(request.nbytes for request in harness.drive.submitted) == 2 * harness.chunk_bytes


def test_a_refined_prediction_cancels_what_has_not_started(harness):
    harness.predict(2, {7: 0.99, 8: 0.9})
    harness.step()
    harness.predict(2, {9: 0.99})
    harness.drain()
    assert harness.list_reads() == [(2, 7), (2, 9)]
    assert sum(request.nbytes for request in harness.drive.submitted) < 2 * harness.chunk_bytes
    assert harness.cache.tables[2].records["load_state"][8] == NOT_LOADED


def test_up_matrices_are_usable_before_the_down_matrix_is_read(harness):
    harness.cache.resolve_experts(0, np.array([[3]]))
    states = []
    while LOADED not in states:
        harness.step()
        states.append(harness.cache.load_state[3])
    assert UP_LOADED in states


def test_predictions_evict_no_expert_that_is_selected_or_predicted(harness):
    selected = np.arange(EXPERT_COUNT)
    harness.cache.resolve_experts(0, selected[None])
    for layer in range(1, LAYER_COUNT):
        harness.predict(layer, dict.fromkeys(range(EXPERT_COUNT), 0.99))
    harness.drain()
    assert (harness.cache.load_state[selected] == LOADED).all()
    assert EXPERT_COUNT < len(harness.list_reads()) < LAYER_COUNT * EXPERT_COUNT
    assert harness.cache.state["eviction_count"] == 0


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("fraction", [0, 0.4])
def test_logits_do_not_depend_on_the_order_of_requests(large_experts, fraction, threads):
    harness = Harness(large_experts, fraction, threads=threads)
    with harness.model as model:
        np.testing.assert_array_equal(
            model.logits(TOKENS), flashstream.load(large_experts).logits(TOKENS)
        )


def test_a_failed_read_names_its_cause_and_the_next_pass_succeeds(harness, large_experts):
    harness.drive.get_error = lambda request: errno.EIO * (request.file_index == 2)
    with pytest.raises(StoreError, match=f"cannot read .*: {os.strerror(errno.EIO)}"):
        harness.model.logits(TOKENS)
    harness.drive.get_error = lambda request: 0
    expected = flashstream.load(large_experts).logits(TOKENS)
    np.testing.assert_array_equal(harness.model.logits(TOKENS), expected)


@pytest.mark.parametrize("layer", [0, LAYER_COUNT - 1])
def test_no_result_is_returned_from_a_corrupt_expert(large_experts, tmp_path, layer):
    """The last layer's checksums are still pending when its kernels have run."""
    root = shutil.copytree(large_experts, tmp_path / "store")
    with tiny.load_streamed(root, 0.6) as model:
        source = model.decoder.weights.experts.blocks[layer * EXPERT_COUNT].source
    chunks = np.memmap(source.shard.path, np.uint8, "r+", shape=source.table.nbytes)
    chunks[100 :: source.table.chunk_bytes] ^= 1
    chunks.flush()
    with tiny.load_streamed(root, 0.6) as model, pytest.raises(StoreError, match="its checksum"):
        model.logits(TOKENS[:1])


def test_requests_are_aligned_for_4k_sectors(harness):
    harness.model.logits(TOKENS)
    requests = harness.drive.submitted
    assert len(requests) > 20
    assert not any((r.offset | r.address | r.nbytes) % 4096 for r in requests)
