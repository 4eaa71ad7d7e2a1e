"""What favouring cached experts saves on a slow disk, and what it costs."""

from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

import flashstream
from flashstream.calibration.corpus import tokenize
from flashstream.calibration.quality import QualityAccumulator
from flashstream.planning.stored_model import StoredModel
from tools.benchmark.lossy import (
    DecodeStepper,
    get_held_out_windows,
    make_slow_disk_job,
    measure_speeds,
)
from tools.benchmark.models import MEMORY_CAPS_MIB
from tools.benchmark.processes import run_command
from tools.benchmark.programs import FLASHSTREAM
from tools.benchmark.report import Rows
from tools.benchmark.runner import Runner


class Sample(NamedTuple):
    prompt: list[int]  # which is not scored
    tokens: list[int]
    exact_logits: np.ndarray


def _make_samples(runner: Runner, store: Path) -> dict[str, list[Sample]]:
    with flashstream.load(store, device="cpu") as model:

        def make_sample(prompt: list[int], tokens: list[int]) -> Sample:
            return Sample(prompt, tokens, model.logits(prompt + tokens)[len(prompt) :])

        def generate_sample(prompt: list[int]) -> Sample:
            answer = model.generate(prompt, max_tokens=128, temperature=0).read()
            return make_sample(prompt, tokenize(model.text, answer))

        texts = get_held_out_windows(runner, store)
        kinds = {
            kind: [make_sample([], window) for window in windows] for kind, windows in texts.items()
        }
        prompts = (tokenize(model.text, prompt) for prompt in runner.get_chat_prompts("moe"))
        return kinds | {"chat answers": [generate_sample(prompt) for prompt in prompts]}


def _measure_kl(model: flashstream.Model, samples: list[Sample]) -> float:
    """Decode token by token, so that the real cache determines the skipping."""
    quality = QualityAccumulator()
    for prompt, tokens, exact_logits in samples:
        with closing(DecodeStepper(model.decoder, prompt)) as stepper:
            logits = np.vstack([stepper.step(token) for token in tokens])
        quality.add_logits(exact_logits, logits, tokens[1:])
    return quality.compute_metrics()["kl"]


def benchmark_experts(runner: Runner) -> Rows:
    store, cap, bounds = (
        runner.models.get_store("moe"),
        MEMORY_CAPS_MIB["moe"],
        runner.settings.max_kl,
    )
    if not StoredModel.open(store).predictors:
        run_command(FLASHSTREAM.make_command("calibrate", store))
    lossy = {f"--max-kl {kl}": (store, make_slow_disk_job(cap, ["--max-kl", kl])) for kl in bounds}
    yield from measure_speeds(runner, "moe", {"Exact": (store, make_slow_disk_job(cap)), **lossy})

    kinds = _make_samples(runner, store)
    context = max(len(s.prompt + s.tokens) for samples in kinds.values() for s in samples)
    for kl in bounds:
        runner.clear_usage_records()
        with flashstream.load(store, f"{cap}M", context=context, max_kl=kl, device="cpu") as model:
            yield {
                "--max-kl": kl,
                "Tolerance": model.plan.skipping.expert_tolerance,
                **{f"KL: {kind}": _measure_kl(model, samples) for kind, samples in kinds.items()},
            }
