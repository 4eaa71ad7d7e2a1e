"""How often experts miss in caches of each size, on real models' routing and on our own runs'."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import flashstream
from flashstream.kernels.cpu.runtime.library import KernelLibrary
from flashstream.kernels.expert_table import FAST_DECAY, FAST_WEIGHT, SLOW_DECAY
from flashstream.measure.optimal_cache import count_optimal_misses
from flashstream.planning.miss_rates import CACHED_FRACTIONS
from flashstream.systems.machine import get_kernel_directory
from tools import tier_simulation
from tools.benchmark.report import Rows
from tools.benchmark.runner import Runner

# Each is the decays of an expert's counts, and their weights in its score.
POLICIES = {
    "our score": ([SLOW_DECAY, FAST_DECAY], [1, FAST_WEIGHT]),
    "one count that decays 3%": ([0.97], [1]),
    "least recently used": ([0.5], [1]),
}
RECORDED_TOKENS = 256

Trace = np.ndarray  # [token, use]: an expert's index across all layers


def _read_layer_trace(path: Path) -> tier_simulation.RoutingTrace:
    """Assume that each layer's expert count is a power of two."""
    chosen = np.array([json.loads(line)["layers"] for line in path.read_text().splitlines()])
    return tier_simulation.RoutingTrace(chosen, 1 << int(chosen.max()).bit_length())


def _read_trace(path: Path) -> tuple[Trace, int]:
    """Also return the expert count."""
    chosen, expert_count, _ = _read_layer_trace(path)
    layer_count = chosen.shape[1]
    return (chosen + expert_count * np.arange(layer_count)[:, None]).reshape(
        len(chosen), -1
    ), layer_count * expert_count


def _record_trace(store: Path, prompts: list[str]) -> tuple[Trace, int]:
    with flashstream.load(store, "4G", context=512, draft=False, device="cpu") as model:
        selector, tokens = model.decoder.weights.experts, []
        for prompt in prompts:
            passes = selector.start_usage_log()
            model.generate(
                prompt, max_tokens=RECORDED_TOKENS + 1, temperature=0, ignore_eos=True
            ).read()
            tokens += passes[-RECORDED_TOKENS:]
        return np.array(tokens), len(selector.blocks)


def _simulate_misses(
    trace: Trace, expert_count: int, slot_count: int, decays: list, weights: list
) -> Iterator[int]:
    counts, cached = np.zeros((expert_count, len(decays))), np.zeros(expert_count, bool)
    for used in trace:
        yield np.count_nonzero(~cached[used])
        counts *= decays
        counts[used] += 1
        cached[used] = True
        if (excess := np.count_nonzero(cached) - slot_count) > 0:
            scores = np.where(cached, counts @ weights, np.inf)
            cached[np.argpartition(scores, excess)[:excess]] = False


def benchmark_routing(runner: Runner) -> Rows:
    traces = {path.stem: _read_trace(path) for path in runner.settings.traces}
    traces["moe"] = _record_trace(runner.models.get_store("moe"), runner.get_chat_prompts("moe", 3))
    traces["synthetic 30b"] = _record_trace(
        runner.models.get_synthetic_store("30b"), runner.get_chat_prompts("moe", 3)
    )
    for name, (trace, expert_count) in traces.items():
        warmup_tokens = len(trace) // 3  # the tokens before it fill the cache
        sizes = {
            f"{fraction:.1%} cached": int(fraction * expert_count)
            for fraction in CACHED_FRACTIONS[1:-1]
        }
        for policy, rule in POLICIES.items():
            counts = {
                k: sum([*_simulate_misses(trace, expert_count, n, *rule)][warmup_tokens:])
                for k, n in sizes.items()
            }
            miss_rates = {
                column: count / trace[warmup_tokens:].size for column, count in counts.items()
            }
            yield {"Trace": name, "Policy": policy, **miss_rates}
        uses = trace[warmup_tokens:].ravel().tolist()
        optimal = {column: count_optimal_misses(uses, n) / len(uses) for column, n in sizes.items()}
        yield {"Trace": name, "Policy": "optimal", **optimal}


def benchmark_tiers(runner: Runner) -> Rows:
    """Compare the disk reads of VRAM and RAM as two tiers with those of one cache of their size."""
    kernels = KernelLibrary(get_kernel_directory(), [], print)
    fractions = tier_simulation.VRAM_FRACTION, tier_simulation.RAM_FRACTION
    traces = {path.stem: _read_layer_trace(path) for path in runner.settings.traces}
    traces["synthetic 30b"] = tier_simulation.generate_trace("30b", 3 * RECORDED_TOKENS)
    for name, trace in traces.items():
        token_count, warmup_tokens = len(trace.experts), len(trace.experts) // 3
        for machine_name, machine in tier_simulation.MACHINES.items():
            simulation = tier_simulation.TierSimulation(kernels, trace, fractions, machine)
            simulation.run_passes(range(warmup_tokens))
            stats = simulation.run_passes(measured := range(warmup_tokens, token_count))
            tiered = stats.read_count / len(measured)
            single = simulation.count_single_cache_reads(token_count)[warmup_tokens:].mean()
            yield {
                "Trace": name,
                "Simulated machine": machine_name,
                "Experts read a token": tiered,
                "With one cache": float(single),
                "Ratio": tiered / float(single),
            }
