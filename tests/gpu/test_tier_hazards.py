"""The expert tiers under random routing on the simulated GPU, and with each wait removed in turn.

Kernels are replaced by checks of the bytes that they would read, so that many layers run quickly.
"""

import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import triton_interpreter
from gpu_loading import load_on_gpu
from shuffled_drive import ShuffledDrive
from simulated_gpu import POISON, SimulatedDriver

import flashstream.streaming
from flashstream.kernels.cpu.device import view_host_bytes
from flashstream.kernels.cuda.runtime.kernel import Copy
from flashstream.store.buffers import Routes
from flashstream.streaming.selectors.tiered_experts import MixtureStep

pytestmark = pytest.mark.simulated

TOP_K = 3
WAITS = ("wait_event", "query_event", "synchronize_event", "synchronize_stream")
MODULES = {"vram_cache.py", "tiered_experts.py", "gpu_expert_dispatch.py"}
STREAMING_DIRECTORY = Path(flashstream.streaming.__file__).parent
# The fractions of the experts in VRAM and in RAM, and the simulator's seed.
SCENARIOS = [(0.3, 0.1, 0), (0.05, 0.0, 0), (0.5, 0.3, 1), (0.15, 0.05, 2), (0.3, 1.0, 3)]


class TierChecker:
    """Runs layers as `TieredExpertDispatcher` does. The CPU too runs as late as it may."""

    def __init__(self, model, driver, seed):
        self.driver, self._random = driver, np.random.default_rng(seed)
        self._weights, self._context = model.decoder.weights, model.decoder.device.context
        self.selector = selector = self._weights.experts
        self._event, self._cpu_queue = self._context.create_event(), []
        self._expected = {
            block: np.fromfile(
                block.source.shard.path, np.uint8, block.nbytes, offset=block.start * block.nbytes
            )
            for block in selector.blocks
        }
        self.cpu = selector.gpu.host
        self._run_host_kernels, self.cpu.synchronize = self.cpu.synchronize, self._run_cpu_queue
        self._poison_freed_slots()
        poll_copies = selector.vram.poll_copies
        selector.vram.poll_copies = lambda: (poll_copies(), self._check_downloads())
        selector.offload_policy.count_prefetches = lambda *_: 2  # whatever the timing

    def _run_cpu_queue(self):
        while self._cpu_queue:
            self._cpu_queue.pop(0)()

    def _get_queued_copies(self):
        queues = self.selector.gpu.expert_uploads, self.selector.gpu.expert_downloads
        return [c for queue in queues for c in queue.stream.handle if isinstance(c, Copy)]

    def _recover(self, is_cache_valid):
        self._weights.recover(is_cache_valid)
        targets = [copy.target for copy in self._get_queued_copies()]
        assert is_cache_valid or all(map(self._context.memory.contains, targets))

    def _poison_freed_slots(self):
        reader, drives = self._weights.reader, self._weights.cache.reads.drives
        vram, sources = self.selector.vram, dict.fromkeys(b.source for b in self.selector.blocks)
        files = [reader.disk.files[source.shard.path] for source in sources]
        drives.drives[0].close()
        drives.replace_drive(0, ShuffledDrive({}, files))  # it poisons a slot when a read starts
        demote = vram._demote_expert

        def demote_and_poison(block, slot):
            if not (download_number := demote(block, slot)):
                view_host_bytes(vram._slot_addresses[slot], block.nbytes)[:] = POISON
            return download_number

        vram._demote_expert = demote_and_poison

    def _check_downloads(self):
        """A RAM slot stays pinned until the copy to it has run."""
        ram, targets = self._weights.cache, [copy.target for copy in self._get_queued_copies()]
        assert ram.experts.pin_count[np.isin(ram.slot_addresses, targets)].all()

    def _check_bytes(self, block, address):
        assert address, "the expert has been evicted"
        assert np.array_equal(view_host_bytes(address, block.nbytes), self._expected[block])

    def _launch_experts(self, blocks, address_table, computed):
        """As `run_experts`, whose two kernels must see the same entries."""
        table, entries = view_host_bytes(address_table, 8 * 16).view(np.int64), []

        def run_kernel():
            entries.append([int(table[block.start]) for block in blocks])
            assert entries[0] == entries[-1]
            for block, address in zip(blocks, entries[-1], strict=True):
                if address:
                    self._check_bytes(block, address)
                    computed.add(block)

        for _ in range(2):
            self._context.launch(run_kernel, [1])

    def _run_layer(self, layer, experts, predicted):
        selector, vram_experts = self.selector, self.selector.vram.experts
        layer_blocks = selector._layer_blocks[layer]
        blocks, on_gpu, on_cpu = [layer_blocks[i] for i in np.unique(experts)], set(), set()
        cpu_experts = np.zeros(1 + len(layer_blocks), np.int64)

        offsets = np.append(0, np.bincount(experts.ravel(), minlength=16).cumsum())
        routes = Routes(*[0] * 5, offsets.ctypes.data, cpu_experts.ctypes.data, 0, 0, 0)

        def run_split(is_first=False):
            self._run_cpu_queue()
            self.cpu.ops.split_experts(routes, selector.split_tables[layer], is_first)
            self._run_host_kernels()
            self._cpu_queue.append(compute_on_cpu)

        def run_first_split():
            for cache in (vram_experts, self._weights.cache.experts):
                cache.resolve_experts(layer, experts)
            if predicted is not None:
                vram_experts.set_predictions(layer + 1, np.isin(range(16), predicted))
            run_split(is_first=True)

        def compute_on_cpu():
            for block in (layer_blocks[i] for i in cpu_experts[1 : 1 + cpu_experts[0]]):
                assert self._weights.cache.experts.slot_of[block.expert_id] >= 0
                self._check_bytes(block, int(block.source.addresses[block.start]))
                on_cpu.add(block)

        def combine(computed_on_cpu):
            for block in blocks:
                assert block in (
                    computed_on_cpu if selector.gpu.host_experts[block.start] else on_gpu
                )

        table = selector.uploaded_addresses.ctypes.data
        steps = run_first_split, run_split, partial(self._launch_experts, blocks, table, on_gpu)
        step = MixtureStep(layer, len(experts), True, predicted and layer + 1, *steps)
        self._context.stream.record(self._event)
        self._launch_experts(blocks, selector.get_address_table(layer), on_gpu)
        selector.prepare_step(step)
        self._event.synchronize()
        selector.compute_missing(step)
        self._context.launch(partial(combine, {*on_cpu}), [1])

    def run_pass(self):
        """Run a pass of random size and batch count, which is sometimes interrupted."""
        random, selector = self._random, self.selector
        token_count, batch_count = [(1, 1), (1, 1), (2, 1), (20, 1), (3, 2)][random.integers(5)]
        layer_count, expert_count = len(selector.tables), len(selector.tables[0].records)
        selector.gpu.rates.forced_cpu_fraction = [0, 0.5, 1][random.integers(3)]
        selector.start_pass(token_count)
        selector.should_prefetch(100)
        for layer in range(layer_count):
            for _ in range(batch_count):
                experts = random.random((token_count, expert_count)).argsort()[:, :TOP_K]
                predicted = random.permutation(expert_count)[:TOP_K].tolist()
                self._run_layer(layer, experts, predicted if layer + 1 < layer_count else None)
            if random.random() < 0.03:
                return self._recover(is_cache_valid=random.random() < 0.3)
        self._context.stream.synchronize()
        selector.end_pass(token_count)

    def reset(self):
        """Discard whatever a failed check has left."""
        self._cpu_queue.clear()
        with mock.patch.object(triton_interpreter, "run_launch"):
            self._weights.recover(is_cache_valid=False)
            self.selector.gpu.expert_uploads.synchronize()


@pytest.fixture
def checkers(store, monkeypatch):
    monkeypatch.setattr(triton_interpreter, "run_launch", lambda launch, *_: launch.kernel())
    monkeypatch.setattr("flashstream.model.Decoder.forward", mock.Mock())  # the pass at startup
    monkeypatch.setattr("flashstream.assembly.save_usage", mock.Mock())
    path, checkers = store("granitemoe", num_hidden_layers=6), []
    with ExitStack() as cleanup:
        for *fractions, seed in SCENARIOS:
            driver = SimulatedDriver(seed)
            model = cleanup.enter_context(
                load_on_gpu(path, "ssd", *fractions, driver=driver, threads=1)
            )
            checkers.append(TierChecker(model, driver, seed))
        yield checkers


def find_call_site():
    """Return the innermost line of the tiers' code on the stack, unless a shared wait is nearer."""
    frame = sys._getframe()
    while frame := frame.f_back:
        path = Path(frame.f_code.co_filename)
        if path.name in MODULES:
            return path.name, frame.f_code.co_name, frame.f_lineno
        if path.parent == STREAMING_DIRECTORY:
            return None
    return None


@contextmanager
def intercept_waits(checker, should_wait):
    """Call `should_wait` with the site of each wait for the GPU or the CPU, and obey it."""

    def wrap(wait):
        return lambda *arguments: wait(*arguments) if should_wait(find_call_site()) else True

    driver, cpu = checker.driver, checker.cpu
    with (
        mock.patch.multiple(driver, **{name: wrap(getattr(driver, name)) for name in WAITS}),
        mock.patch.object(cpu, "synchronize", wrap(cpu.synchronize)),
    ):
        yield


def run_passes(checker, should_wait):
    with intercept_waits(checker, should_wait):
        for _ in range(60):
            checker.run_pass()


def is_removal_detected(checkers, removed_site):
    for checker in checkers:
        checker.reset()
        try:
            run_passes(checker, lambda site: site != removed_site)
        except AssertionError:
            return True
    return False


def test_every_wait_is_necessary_and_together_they_suffice(checkers):
    sites, counts = set(), []
    for checker in checkers:
        run_passes(checker, lambda site: sites.add(site) or True)
        selector = checker.selector
        counts.append([*vars(selector.tier_stats).values(), selector.vram.demotion_count])
    assert np.sum(counts, 0).all()
    sites.discard(None)
    assert len(sites) >= 9
    assert [site for site in sorted(sites) if not is_removal_detected(checkers, site)] == []
