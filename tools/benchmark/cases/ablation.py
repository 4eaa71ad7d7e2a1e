"""The steps of LLM in a Flash, on a synthetic OPT-6.7B with half its size in RAM (26 GB of disk).

A real run is traced. Each step then replays on the disk the reads that it implies.
"""

import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

import flashstream
from flashstream.assembly import CPU_ONLY, load_base_kernels
from flashstream.decoder.probe import Probe
from flashstream.planning.options import PlanOptions
from flashstream.planning.planner import make_plan
from flashstream.planning.stored_model import StoredModel
from flashstream.store.arena import Arena
from flashstream.store.layouts import SECTOR
from flashstream.store.reads import AsyncReader, FileRead, GatherRead
from flashstream.store.roles import TableRole
from flashstream.store.shard import Shard
from flashstream.streaming.disk_profile import measure_disk_profile
from flashstream.streaming.drives import open_reader
from flashstream.streaming.reader import NeuronRead
from flashstream.utils.sizes import MIB
from tools.benchmark.lossy import DecodeStepper
from tools.benchmark.processes import SLOW_DISK_MB_S, BenchmarkError, Limits, run_command
from tools.benchmark.programs import FLASHSTREAM, THREADS, Job
from tools.benchmark.report import Rows
from tools.benchmark.runner import PROMPTS, Runner

TRACED_TOKENS, REPLAYED_TOKENS, WINDOW = 24, 3, 4  # tokens
CONTEXT, BLOCK_BYTES, ARENA_BYTES = 512, 4 * MIB, 64 * MIB


def trace_selection(store: str, mib: int, output_path: str) -> dict[str, float]:
    """Save masks [token, layer, neuron] of what a run selects, and of what it reads."""
    with flashstream.load(store, mib * MIB, context=CONTEXT, draft=False, device="cpu") as model:
        ffns, reader = model.stored.ffn_tables, model.decoder.weights.reader
        if model.plan.skipping.neurons.keys() != ffns.keys():
            raise BenchmarkError(f"not every layer selects neurons in {mib} MiB: {model.mode}")
        stepper = DecodeStepper(model.decoder, model.text.encode(PROMPTS[0], CONTEXT))
        selected = np.zeros((TRACED_TOKENS, len(ffns), ffns[0].chunk_count), bool)
        read, submit_reads = np.zeros_like(selected), reader.submit_reads

        def record_selection(layer: int, _: np.ndarray, mask: np.ndarray) -> None:
            selected[token, layer] = mask[0]

        def record_reads(reads: Sequence[FileRead]) -> None:
            for request in reads:
                if isinstance(request, NeuronRead):
                    read[token, request.source.table.layer, request.disk_indices] = True
            submit_reads(reads)

        reader.submit_reads = record_reads
        for token in range(TRACED_TOKENS):  # noqa: B007 (read by the closures above)
            stepper.step(int(stepper.logits.argmax()), Probe(on_input=record_selection))
    np.savez(output_path, selected=selected, read=read)
    recent = np.any(
        [selected[WINDOW - distance : -distance] for distance in range(1, WINDOW + 1)], axis=0
    )
    return {
        "Share of neurons selected": selected.mean(),
        f"Share not in the last {WINDOW} tokens' sets": (selected[WINDOW:] & ~recent).mean(),
    }


def _time_reads_ms(reader: AsyncReader, batches: Iterable[Sequence[FileRead]]) -> float:
    started = time.perf_counter()
    for reads in batches:
        reader.submit(reads)
        for read in reads:
            reader.wait(read)
            read.raise_if_failed()
    return (time.perf_counter() - started) * 1e3


def _iterate_sequential_reads(
    shards: Sequence[Shard], fraction: float, arena: Arena
) -> Iterator[list[FileRead]]:
    """Read the first `fraction` of each shard."""
    for shard in shards:
        end = int(shard.table.nbytes * fraction) // SECTOR * SECTOR
        yield [
            FileRead(
                shard.path,
                offset,
                min(BLOCK_BYTES, end - offset),
                arena.start + offset % ARENA_BYTES,
            )
            for offset in range(0, end, BLOCK_BYTES)
        ]


def _make_gather(ffn: Shard, mask: np.ndarray, read_through: int, arena: Arena) -> GatherRead:
    rows, size = np.flatnonzero(mask), ffn.chunk_bytes
    addresses = arena.start + size * (np.arange(len(rows)) % 2048)
    return GatherRead(ffn.path, rows, addresses, size, read_through, arena.start)


def _make_unbundled_gathers(ffn: Shard, mask: np.ndarray, arena: Arena) -> list[GatherRead]:
    """Read a neuron's row and its column with separate requests."""
    half = ffn.chunk_bytes // 2 // SECTOR * SECTOR
    gathers = [_make_gather(ffn, mask, 0, arena) for _ in range(2)]
    for index, gather in enumerate(gathers):
        gather.iovecs[:, 1], gather.nbytes = half, half * len(gather.iovecs)
        gather.offsets += index * half
    return gathers


def replay_reads(store: str, mib: int, traced: str) -> dict[str, float]:
    """Return each step's milliseconds of reading for a token, on an otherwise idle disk."""
    stored, saved, arena = StoredModel.open(Path(store)), np.load(traced), Arena(ARENA_BYTES)
    dense = make_plan(stored, PlanOptions(mib * MIB, THREADS, CONTEXT), CPU_ONLY)
    shards = [
        Shard(stored.root, stored.entries[table.key]) for table in dense.requirements.dense_tables
    ]
    ffns = [shard for shard in shards if shard.table.role is TableRole.FFN]
    resident = dense.ram.count_resident_dense_bytes(dense.ram.arena_bytes) / sum(
        s.table.nbytes for s in shards
    )
    kernels = load_base_kernels()
    read_through = measure_disk_profile(kernels, ffns).get_max_gap_chunks(ffns[0].chunk_bytes)
    selected, read = (
        [pair for token in saved[name][-REPLAYED_TOKENS:] for pair in zip(ffns, token, strict=True)]
        for name in ("selected", "read")
    )
    steps = {  # the batches of reads, and the tokens that they are for
        "naive": (_iterate_sequential_reads(shards, 1, arena), 1),
        "half resident": (_iterate_sequential_reads(shards, 1 - resident, arena), 1),
        "predictor": (
            (_make_unbundled_gathers(*pair, arena) for pair in selected),
            REPLAYED_TOKENS,
        ),
        "window": ((_make_unbundled_gathers(*pair, arena) for pair in read), REPLAYED_TOKENS),
        "bundling": (
            ([_make_gather(*pair, read_through, arena)] for pair in read),
            REPLAYED_TOKENS,
        ),
    }
    with closing(open_reader(kernels, [shard.path for shard in shards])) as reader:
        return {name: _time_reads_ms(reader, reads) / n for name, (reads, n) in steps.items()}


def _plot_times(times: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3), layout="constrained")
    for axes, (disk, steps) in zip(figure.subplots(1, 2, sharey=True), times.items(), strict=True):
        axes.bar_label(axes.barh([*steps][::-1], [*steps.values()][::-1]), fmt="{:,.0f}", padding=3)
        axes.set(xscale="log", xlim=(10, 1e5), xlabel="ms of reading a token", title=disk)
    figure.suptitle("Synthetic OPT-6.7B shape, 16-bit, half its size in RAM")
    figure.savefig(path)


def _get_store(runner: Runner) -> Path:
    store = runner.work_directory / "synthetic-opt"
    if not (store / "zarr.json").exists():
        source = runner.make_scratch_path("synthetic-opt-hf")
        run_command([sys.executable, "-m", "tools.synthetic", source])
        run_command(
            FLASHSTREAM.make_command("convert", source, store, "--quant", "none", "--no-calibrate")
        )
        shutil.rmtree(source)
    if not StoredModel.open(store).predictors:
        run_command(FLASHSTREAM.make_command("calibrate", store, "--tokens", 256))
    return store


def benchmark_ablation(runner: Runner) -> Rows:
    store, traced = _get_store(runner), runner.scratch_directory / "trace.npz"
    mib = StoredModel.open(store).weights.nbytes // 2 // MIB
    disks = {"fast disk": Limits(mib), "slow disk": Limits(mib, SLOW_DISK_MB_S)}
    yield runner.call_in_subprocess(trace_selection, store, disks["fast disk"], mib, traced)

    times = {
        name: runner.call_in_subprocess(replay_reads, store, limits, mib, traced)
        for name, limits in disks.items()
    }
    for disk, steps in times.items():
        for step, ms in steps.items():
            yield {"Step": f"{step}, {disk}", "ms a token": ms, "Gain": steps["naive"] / ms}

    for disk, limits in disks.items():
        job = Job(TRACED_TOKENS, limits, draft=False)
        predicted = runner.generate(store, job, PROMPTS[0])["decode_tok_s"]
        job = replace(job, max_tokens=3 if limits.disk_mb_s else 8, options=["--exact"])
        exact = runner.generate(store, job, PROMPTS[0])
        yield {
            "Decode": disk,
            "Predicted, tok/s": predicted,
            "--exact": exact["decode_tok_s"],
            "Over --exact": predicted / exact["decode_tok_s"],
            "Mode of --exact": exact["mode"],
        }
    _plot_times(times, runner.work_directory / "ablation.svg")
