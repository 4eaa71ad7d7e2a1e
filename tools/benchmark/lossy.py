"""Shared code of the cases that trade quality for speed."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from flashstream.calibration.corpus import build_corpus, tokenize
from flashstream.decoder.decoder import Decoder
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.probe import NO_PROBE, Probe
from flashstream.decoder.spans import Span
from flashstream.model import read_text
from flashstream.planning.stored_model import StoredModel
from tools.benchmark.processes import SLOW_DISK_MB_S, Command, Limits
from tools.benchmark.programs import Job
from tools.benchmark.report import Rows
from tools.benchmark.runner import Runner, get_median, get_read_mb_per_token

WINDOW_COUNT, WINDOW_TOKENS = 4, 256
SLOW_DISK_CONTEXT = 128


def get_held_out_windows(runner: Runner, store: Path) -> dict[str, list[list[int]]]:
    """Return token windows by kind. None was fitted, but calibration's bounds use the last two
    kinds.
    """
    text = read_text(StoredModel.open(store))
    held_out = build_corpus(text, None, 2000, WINDOW_TOKENS).held_out
    prose = tokenize(text, runner.read_prose(20_000))
    kinds = {
        "prose": [
            prose[start : start + WINDOW_TOKENS]
            for start in range(0, WINDOW_COUNT * WINDOW_TOKENS, WINDOW_TOKENS)
        ]
    }
    return kinds | {kind: held_out[kind][:WINDOW_COUNT] for kind in ("code", "languages")}


class DecodeStepper:
    """Runs one sequence: the prompt in one pass, and then one token a pass."""

    def __init__(self, decoder: Decoder, prompt: Sequence[int]) -> None:
        self._decoder, self._kv = decoder, KvCache(decoder.pools)
        if prompt:
            self.logits = decoder.forward([Span(self._kv, 0, prompt)], 1)

    def step(self, token: int, probe: Probe = NO_PROBE) -> np.ndarray:
        span = Span(self._kv, len(self._kv.tokens), [token])
        self.logits = self._decoder.forward([span], 1, probe=probe).copy()
        return self.logits

    def close(self) -> None:
        self._kv.trim(0)


def make_slow_disk_job(mib: int, options: Command = ()) -> Job:
    return Job(48, Limits(mib, SLOW_DISK_MB_S), SLOW_DISK_CONTEXT, draft=False, options=options)


def measure_speeds(runner: Runner, model: str, runs: Mapping[str, tuple[Path, Job]]) -> Rows:
    prompts, first_tok_s = runner.get_chat_prompts(model, 3), 0.0
    for name, (store, job) in runs.items():
        results = [runner.generate(store, job, prompt) for prompt in prompts]
        first_tok_s = first_tok_s or get_median(results)
        yield {
            "Case": f"{name}, {job.limits}",
            "tok/s": get_median(results),
            "Over the first row": get_median(results) / first_tok_s,
            "MB read a token": get_read_mb_per_token(results, job),
            "Mode": results[0]["mode"],
        }
