"""Decode and prefill speed on the real models, beside the baseline and llama.cpp."""

from collections.abc import Sequence
from dataclasses import replace

from flashstream.utils.sizes import MIB
from tools.benchmark.models import DRAFTS
from tools.benchmark.processes import SLOW_DISK_MB_S, UNCAPPED, BenchmarkError, Limits
from tools.benchmark.programs import Job
from tools.benchmark.report import Rows, make_peer_columns
from tools.benchmark.runner import Runner, get_median, get_read_mb_per_token, get_token_ids


def _measure_llama_cpp(
    runner: Runner, model: str, limits: Limits, prompts: list[str]
) -> tuple[float | None, float | None]:
    """Return tok/s without and with a draft. Under a cap, every token reads the same, so a few
    suffice.
    """
    plain = drafted = Job(runner.settings.tokens, limits)
    if runner.settings.brief and limits.mib:
        prompts = prompts[:1]
        plain = replace(plain, max_tokens=6 if limits.disk_mb_s else 12)
        drafted = replace(drafted, max_tokens=16 if limits.disk_mb_s else 48)
    return (
        runner.measure_llama_cpp(model, plain, prompts),
        runner.measure_llama_cpp_speculative(model, drafted, prompts),
    )


def _measure_decode(runner: Runner, model: str, jobs: Sequence[Job]) -> Rows:
    """llama.cpp is run within each job's limits, and compared uncapped too where that is one."""
    store, prompts = runner.models.get_store(model), runner.get_chat_prompts(model)
    distinct_limits = dict.fromkeys(job.limits for job in jobs)
    peer = {
        limits: _measure_llama_cpp(runner, model, limits, prompts) for limits in distinct_limits
    }
    first_answers = None
    for job in jobs:
        results = runner.compare_with_baseline(store, job, prompts)
        first_answers = first_answers or get_token_ids(results.current)
        if get_token_ids(results.current) != first_answers:
            raise BenchmarkError(f"the budget or the draft changed an answer of {model}")
        speed, (plain, drafted) = get_median(results.current), peer[job.limits]
        yield {
            "Case": f"{model}, {job.limits}" + ("" if job.draft else ", no draft"),
            **results.make_columns(),
            **make_peer_columns("llama.cpp", plain, speed),
            **({"llama.cpp with the draft": drafted} if runner.llama_cpp else {}),
            **(
                make_peer_columns("uncapped llama.cpp", peer[UNCAPPED][0], speed)
                if UNCAPPED in peer
                else {}
            ),
            "MB read a token": round(get_read_mb_per_token(results.current, job)),
            "Peak MiB": max(result["peak_memory_bytes"] for result in results.current) // MIB,
        }


def benchmark_decode(runner: Runner) -> Rows:
    tokens = runner.settings.tokens
    for model, cap in runner.caps.items():
        jobs = [Job(tokens, draft=False), Job(tokens, Limits(cap))]
        if model in DRAFTS:
            jobs += [Job(tokens, Limits(cap), draft=False), Job(tokens)]
        yield from _measure_decode(runner, model, jobs)


def benchmark_slow_disk(runner: Runner) -> Rows:
    tokens = min(runner.settings.tokens, 48) if runner.settings.brief else runner.settings.tokens
    for model, cap in runner.caps.items():
        yield from _measure_decode(runner, model, [Job(tokens, Limits(cap, SLOW_DISK_MB_S))])


def benchmark_four_bits(runner: Runner) -> Rows:
    job = Job(runner.settings.tokens, draft=False)
    for model in runner.caps:
        prompts = runner.get_chat_prompts(model)
        results = runner.compare_with_baseline(runner.models.get_store(model, "q4"), job, prompts)
        row = {"Uncapped q4, no draft": model, **results.make_columns()}
        for gguf_type in ("Q4_K_M", "Q4_0"):
            peer_tok_s = runner.measure_llama_cpp(model, job, prompts, gguf_type)
            row |= make_peer_columns(
                f"llama.cpp {gguf_type}", peer_tok_s, get_median(results.current)
            )
        yield row


def benchmark_long_context(runner: Runner) -> Rows:
    job = Job(64, context=4352, draft=False)
    for model in runner.caps:
        store, prompts = (
            runner.models.get_store(model),
            [runner.models.make_filler_text(model, 4096)],
        )
        peer_tok_s = runner.measure_llama_cpp(model, job, prompts)
        for bits in (16, 8):
            results = runner.compare_with_baseline(
                store, replace(job, options=["--kv-bits", bits]), prompts
            )
            yield {
                "Decode after 4,096 tokens, uncapped": f"{model}, {bits}-bit KV",
                **results.make_columns(),
                **make_peer_columns("llama.cpp", peer_tok_s, get_median(results.current)),
            }


def benchmark_prefill(runner: Runner) -> Rows:
    metric = "prefill_tok_s"
    for model, cap in runner.caps.items():
        store, prompts = (
            runner.models.get_store(model),
            [runner.models.make_filler_text(model, 400)] * 3,
        )
        peer_tok_s = runner.measure_llama_cpp(model, Job(2), prompts, metric=metric)
        for limits in (UNCAPPED, Limits(cap)):
            results = runner.compare_with_baseline(store, Job(2, limits), prompts)
            yield {
                "Prefill of 400 tokens": f"{model}, {limits}",
                **results.make_columns(metric),
                **make_peer_columns(
                    "uncapped llama.cpp", peer_tok_s, get_median(results.current, metric)
                ),
            }
