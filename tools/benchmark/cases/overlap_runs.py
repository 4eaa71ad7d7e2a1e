"""The processes of the case `overlap`. Each loads a model once, and returns its measurements."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psutil

import flashstream
from flashstream.measure.timeline import WAITING, Timeline
from flashstream.systems import machine
from flashstream.utils.sizes import MIB
from tools.benchmark.paced_disk import PacedDisk, pace_disks
from tools.benchmark.processes import BenchmarkError
from tools.benchmark.programs import THREADS
from tools.benchmark.runner import Result
from tools.synthetic_routing import CYCLE, FIRST_TOKEN

CONTEXT = 1024
FIRST_ANSWER_TOKENS, ANSWER_TOKENS = 48, 16  # between turns, so that the cache is a decode's
TURN_STRIDE = CYCLE // 4  # between the turns' first tokens, so that each has a new topic
MAX_RESIDENT_READ_BYTES = MIB  # for a token, as the rows of an embedding are always read


@contextmanager
def _load_model(
    store: str, mib: int | None, mirrors: Sequence[str] = (), is_preloaded: bool = False
) -> Iterator[flashstream.Model]:
    options = {"context": CONTEXT, "threads": THREADS, "exact": True, "device": "cpu"}
    with flashstream.load(
        store, mib and mib * MIB, draft=False, mirror=mirrors, **options
    ) as model:
        yield model
        if not is_preloaded and machine.get_peak_memory() > model.budget:
            raise BenchmarkError(f"{store} went over its budget")


def _generate(
    model: flashstream.Model, prompt: str | list[int], token_count: int
) -> flashstream.Answer:
    return model.generate(prompt, max_tokens=token_count, temperature=0, ignore_eos=True)


def _time_decode(
    model: flashstream.Model,
    prompt: str,
    token_count: int,
    disks: Sequence[PacedDisk] = (),
    bytes_per_s: float | None = None,
) -> Result:
    """Return the metrics of one token after the first, from which on `disks` are paced."""
    answer = _generate(model, prompt, token_count)
    next(answer)
    for disk in disks:
        disk.bytes_per_s = bytes_per_s
    timeline, steal_s = Timeline(model.decoder, keep_events=False), psutil.cpu_times().steal
    answer.read()
    stats, times, drive_count = answer.stats, timeline.stop(), max(len(disks), 1)
    return {
        "token_ids": answer.token_ids,
        "token_s": 1 / stats.decode_tok_s,
        "waited_s": times.seconds[WAITING] / (token_count - 1),
        "one_thread_s": times.serial_s / (token_count - 1),
        "steal_s": (psutil.cpu_times().steal - steal_s) / (token_count - 1),
        "read_bytes": stats.read_bytes_per_token,
        "bytes_per_s": bytes_per_s,
        "drive_count": drive_count,
        "busy_fraction": sum(disk.busy_s for disk in disks) / drive_count / stats.decode_s,
    }


def _time_turns(
    model: flashstream.Model,
    prompt: str,
    token_counts: Sequence[int],
    on_follow_up: Callable[[], None] = lambda: None,
) -> list[Result]:
    """Hold one conversation. Consecutive tokens are the synthetic models' running text."""
    history = model.text.encode(prompt, model.context)
    answer, turns = _generate(model, history, FIRST_ANSWER_TOKENS), []
    answer.read()
    on_follow_up()
    for index, token_count in enumerate(token_counts, 1):
        start = FIRST_TOKEN + index * TURN_STRIDE
        # The answer's last token is not in the KV cache yet, so it is one of the turn's.
        history = [*history, *answer.token_ids, *range(start, start + token_count - 1)]
        (answer := _generate(model, history, ANSWER_TOKENS)).read()
        stats = answer.stats
        turns.append(
            {
                "token_ids": answer.token_ids,
                "token_count": stats.prompt_tokens - stats.reused_tokens,
                "first_token_s": stats.prefill_s,
                "read_bytes": stats.read_bytes - stats.decode_read_bytes,
            }
        )
    return turns


def run_resident(store: str, prompt: str, token_count: int, turn_token_counts: list[int]) -> Result:
    """A store that is slightly larger than RAM is run twice, so that all it uses is cached."""
    with _load_model(store, None) as model:
        for _ in range(2):
            result = _time_decode(model, prompt, token_count)
            model.engine.prefix_cache.clear()
            turns = _time_turns(model, prompt, turn_token_counts) if turn_token_counts else []
            model.engine.prefix_cache.clear()
            token_bytes = [turn["read_bytes"] / turn["token_count"] for turn in turns]
            if max([result["read_bytes"], *token_bytes]) <= MAX_RESIDENT_READ_BYTES:
                return result | {"turns": turns}
    raise BenchmarkError(f"{store} does not fit in this machine's free RAM")


def run_decode(
    store: str,
    mib: int,
    is_preloaded: bool,
    prompt: str,
    token_count: int,
    bytes_per_s: float | None,
    mirrors: list[str],
) -> Result:
    is_simulated = bytes_per_s or is_preloaded
    pacing = pace_disks([*map(Path, mirrors)], is_preloaded) if is_simulated else nullcontext([])
    with pacing as disks, _load_model(store, mib, mirrors, is_preloaded) as model:
        return _time_decode(model, prompt, token_count, disks, bytes_per_s)


def run_turns(
    store: str, mib: int, is_preloaded: bool, prompt: str, token_counts: list[int], rate: float
) -> list[Result]:
    def set_pace() -> None:
        disk.bytes_per_s = rate

    with (
        pace_disks((), is_preloaded) as (disk,),
        _load_model(store, mib, (), is_preloaded) as model,
    ):
        return _time_turns(model, prompt, token_counts, set_pace)
