"""The policy of the VRAM and RAM tiers, on the synthetic 30B's routing and a simulated clock."""

import importlib
from pathlib import Path

import numpy as np
import pytest

from flashstream.kernels.cpu.runtime.library import KernelLibrary
from flashstream.systems import machine

WARMUP, MEASURED = range(64), range(64, 160)


@pytest.fixture(scope="module")
def simulator():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2])
        return importlib.import_module("tools.tier_simulation")


@pytest.fixture(scope="module")
def kernels():
    return KernelLibrary(machine.get_kernel_directory(), [], print)


@pytest.fixture(scope="module")
def trace(simulator):
    return simulator.generate_trace("30b", 640)


@pytest.fixture
def simulate(simulator, kernels, trace):
    def simulate(machine_name, ram_fraction=simulator.RAM_FRACTION, trace=trace, **options):
        fractions, machine = (
            (simulator.VRAM_FRACTION, ram_fraction),
            simulator.MACHINES[machine_name],
        )
        return simulator.TierSimulation(kernels, trace, fractions, machine, **options)

    return simulate


@pytest.mark.parametrize(("machine_name", "is_repeatable"), [("laptop", False), ("server", True)])
def test_two_tiers_read_as_much_as_one_cache_of_their_size(simulate, machine_name, is_repeatable):
    simulation = simulate(machine_name, is_repeatable=is_repeatable)
    simulation.run_passes(WARMUP)
    expected = simulation.count_single_cache_reads(MEASURED.stop)[MEASURED.start :].sum()
    assert simulation.run_passes(MEASURED).read_count == pytest.approx(expected, rel=0.1)


def test_experts_that_the_cpu_computes_are_promoted(simulate, trace):
    simulation = simulate("laptop", 1, trace._replace(early_logits=None))
    simulation.gpu.rates.forced_cpu_fraction = 1
    first, *_, last = (simulation.run_passes(range(n, n + 16)) for n in range(0, 128, 16))
    assert last.uploaded_count == last.prefetch_count == simulation.vram.demotion_count == 0
    assert last.cpu_count < 0.25 * last.selected_count < 0.6 * first.cpu_count


def test_split_follows_the_rates(simulate, trace):
    cpu_fractions = []
    for machine_name in ("laptop", "server"):
        stats = simulate(machine_name, 1, trace._replace(early_logits=None)).run_passes(range(4))
        cpu_fractions.append(stats.cpu_count / (stats.cpu_count + stats.uploaded_count))
    assert cpu_fractions[0] > 0.8 > cpu_fractions[1] > 0.5


def test_prefill_moves_experts_once_and_warms_the_cache(simulate, trace):
    simulation, prompt, decoded = simulate("server"), range(512), range(512, 544)
    stats = simulation.run_passes(prompt, len(prompt), batch_tokens=128)
    used_count = sum(len(np.unique(layer)) for layer in trace.experts[prompt].swapaxes(0, 1))
    assert simulation.read_count <= used_count
    assert stats.uploaded_count + stats.prefetch_count + stats.promotion_count <= used_count
    expected = simulation.count_single_cache_reads(decoded.stop)[decoded.start :].sum()
    assert simulation.run_passes(decoded).read_count < 1.25 * expected
