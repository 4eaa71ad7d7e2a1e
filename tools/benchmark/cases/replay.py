"""A model of eight cores: what bounds a recorded token when its kernels are four times as fast."""

import flashstream
from flashstream.kernels.cpu.runtime.library import KernelLibrary
from flashstream.systems.machine import get_kernel_directory
from flashstream.utils.sizes import MIB
from tools.benchmark.models import MEMORY_CAPS_MIB, QUARTER_MIB
from tools.benchmark.paced_disk import pace_disks
from tools.benchmark.processes import UNCAPPED
from tools.benchmark.programs import THREADS
from tools.benchmark.report import Row, Rows
from tools.benchmark.runner import PROMPTS, Runner
from tools.replay.recording import Recorder, Recording
from tools.replay.simulation import PARTS, Machine, Replay
from tools.synthetic_routing import SHAPES

MODELLED_CORES = 8
MODELLED_BYTES_PER_S = 3.5e9, 7e9  # SSDs on PCIe 3 and 4
RECORDED_BYTES_PER_S = 1e9  # well below the real disk, which would otherwise add delays
WARMUP_TOKENS, CONTEXT = 32, 1024


def record_decode(store: str, mib: int, prompt: str, token_count: int) -> Recording:
    """Record `token_count` tokens on a paced disk, after some that fill the cache."""
    recorder, max_tokens = Recorder(), WARMUP_TOKENS + token_count
    options = {"context": CONTEXT, "threads": THREADS, "exact": True, "draft": False}
    with (
        pace_disks() as (disk,),
        recorder.install(),
        flashstream.load(store, mib * MIB, device="cpu", **options) as model,
    ):
        answer = model.generate(prompt, max_tokens=max_tokens, temperature=0, ignore_eos=True)
        while len(answer.token_ids) < WARMUP_TOKENS:
            next(answer)
        disk.bytes_per_s = RECORDED_BYTES_PER_S
        with recorder.record(model) as recording:
            answer.read()
    return recording


def _make_row(label: str, bytes_per_s: float, elapsed_s: float, nbytes: int, passes: int) -> Row:
    return {
        "Machine": label,
        "Disk GB/s": bytes_per_s / 1e9,
        "tok/s": passes / elapsed_s,
        "MB read a token": round(nbytes / passes / 1e6),
    }


def _replay(kernels: KernelLibrary, recording: Recording, label: str, machine: Machine) -> Row:
    result, passes = Replay(kernels, recording, machine).run(), recording.pass_count
    return {
        **_make_row(label, machine.bytes_per_s, result.elapsed_s, result.read_bytes, passes),
        "Share of the limit": result.compute_limit_fraction(machine),
        **{f"{part}, ms": 1e3 * result.seconds[part] / passes for part in PARTS},
    }


def measure_replays(store: str, mib: int, prompt: str, token_count: int) -> list[Row]:
    """The first two rows compare the model with the run that it replays, recorder included."""
    recording = record_decode(store, mib, prompt, token_count)
    kernels, rate = KernelLibrary(get_kernel_directory(), [], print), RECORDED_BYTES_PER_S
    totals = recording.elapsed_s, recording.read_bytes, recording.pass_count
    label, core_factor = f"model of {MODELLED_CORES} cores", MODELLED_CORES / THREADS
    return [
        _make_row("this one, measured", rate, *totals),
        _replay(kernels, recording, "model of this one", Machine(rate, includes_recorder=True)),
        *(
            _replay(kernels, recording, label, Machine(r, core_factor))
            for r in MODELLED_BYTES_PER_S
        ),
    ]


def benchmark_replay(runner: Runner) -> Rows:
    cases = [
        (runner.models.get_synthetic_store(shape), QUARTER_MIB, PROMPTS[0]) for shape in SHAPES
    ]
    (prompt,) = runner.get_chat_prompts("moe", 1)
    cases.append((runner.models.get_store("moe"), MEMORY_CAPS_MIB["moe"], prompt))
    for store, mib, prompt in cases:
        arguments = mib, prompt, runner.settings.tokens
        for row in runner.call_in_subprocess(measure_replays, store, UNCAPPED, *arguments):
            yield {"Model": f"{store.name}, {mib} MiB", **row}
