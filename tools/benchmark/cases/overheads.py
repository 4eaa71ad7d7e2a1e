"""Where time and memory go, beyond reading and multiplying weights."""

import shutil
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from flashstream.measure.timeline import PYTHON
from flashstream.utils.sizes import MIB
from tools.benchmark.models import MEMORY_CAPS_MIB
from tools.benchmark.processes import UNCAPPED, Limits
from tools.benchmark.programs import FLASHSTREAM, Job
from tools.benchmark.report import Row, Rows
from tools.benchmark.runner import PROMPTS, Runner, get_median


def measure_time_breakdown(runner: Runner, store: Path, job: Job, prompts: Sequence[str]) -> Row:
    command = FLASHSTREAM.make_job_command(
        "bench", store, job, "--json", "--raw", "--max-tokens", job.max_tokens
    )
    results = [runner.run_json([*command, f"--prompt={p}"], store, job.limits) for p in prompts]
    times = [defaultdict(float, result["ms_per_token"]) for result in results]
    parts = dict.fromkeys(part for breakdown in times for part in breakdown)
    return {
        "No draft": f"{store.name}, {job.limits}",
        "tok/s": get_median(results),
        "Limit": get_median(results, "limit_tok_s"),
        "Share": get_median(results, "share_of_limit"),
        "Disk GB/s": get_median(results, "disk_bytes_per_s") / 1e9,
        **{f"{part}, ms": get_median(times, part) for part in parts},
        "Python's fraction": statistics.median(
            breakdown[PYTHON] / sum(breakdown.values()) for breakdown in times
        ),
        "On one thread, ms": get_median(results, "one_thread_ms_per_token"),
    }


def _time_startup(runner: Runner, store: Path, limits: Limits) -> float:
    return runner.time_command(
        FLASHSTREAM.make_generate_command(store, Job(1, limits), PROMPTS[0]), store, limits
    )


def benchmark_limit(runner: Runner) -> Rows:
    for model, cap in runner.caps.items():
        tokens = 32 if runner.settings.brief and model == "dense" else runner.settings.tokens
        job = Job(tokens, Limits(cap), draft=False)
        yield measure_time_breakdown(
            runner, runner.models.get_store(model), job, runner.get_chat_prompts(model)
        )


def benchmark_overheads(runner: Runner) -> Rows:
    starts = [_time_startup(runner, runner.models.get_store("small"), UNCAPPED) for _ in range(3)]
    yield {"Figure": "Start to first token and exit, 135M, s", "Value": statistics.median(starts)}

    store, job = runner.models.get_store("moe"), Job(32, context=64, draft=False)
    result = runner.generate(store, job, runner.models.make_filler_text("moe", 32))
    weights = sum(path.stat().st_size for path in store.glob("weights/**/c/0/0"))
    beyond = result["peak_memory_bytes"] - min(weights, result["read_bytes"])
    yield {"Figure": "Peak resident MiB beyond the weights read, moe", "Value": beyond // MIB}

    limits = Limits(MEMORY_CAPS_MIB["moe"])
    for tokens in (50, 5000):
        result = runner.generate(store, Job(tokens, limits, context=5120), PROMPTS[0])
        peak = result["peak_memory_bytes"] // MIB
        yield {"Figure": f"Peak MiB of moe in {limits}, after {tokens:,} tokens", "Value": peak}

    store = runner.make_scratch_path("converted")
    rate = runner.measure_conversion_mb_s(runner.models.get_checkpoint("dense"), store, mib=1024)
    shutil.rmtree(store)
    yield {"Figure": "Converting the 1.7B in 1 GiB, MB/s", "Value": rate}
