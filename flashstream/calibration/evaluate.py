"""Scores a store on a text, against its own exact logits or another model's."""

from array import array
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from flashstream.assembly import CPU_ONLY
from flashstream.calibration import corpus, loading
from flashstream.calibration.quality import QualityAccumulator
from flashstream.calibration.scoring import Trial
from flashstream.errors import FlashStreamError
from flashstream.model import read_text
from flashstream.planning.options import DEFAULT_MAX_KL, PlanOptions
from flashstream.planning.planner import make_plan
from flashstream.planning.stored_model import StoredModel
from flashstream.store.layouts import ceil_div
from flashstream.store.manifest import METADATA
from flashstream.systems import machine
from flashstream.utils.paths import expand_user_path
from flashstream.utils.progress import ProgressCallback, ignore_progress


@dataclass(frozen=True)
class EvalRequest:
    text: str | None = None  # None for the held-out part of each kind of the default text
    max_kl: float = DEFAULT_MAX_KL
    reference: str | None = None  # a store or a checkpoint; None for this store's exact logits
    max_tokens: int | None = None
    budget: int | None = None
    threads: int | None = None
    mirrors: list[Path] | None = None


def _load_reference(
    name: str, threads: int, cleanup: ExitStack
) -> Callable[[list[int]], np.ndarray]:
    if ((root := expand_user_path(name)) / METADATA).exists():
        stored, options = loading.open_store(root, machine.get_default_budget() // 2, threads)
        return loading.create_scorer(stored, options, cleanup).compute_logits
    from flashstream.checkpoint.resolve import locate_checkpoint

    try:
        import torch
    except ImportError:
        raise FlashStreamError(
            "a checkpoint as --reference needs torch; install it, or give a store converted with "
            "--quant none"
        ) from None
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(
        locate_checkpoint(name), dtype=torch.float32, trust_remote_code=False
    ).requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].numpy()


def _tokenize_windows(
    stored: StoredModel, content: str | None, max_tokens: int | None
) -> dict[str, list[array]]:
    """Return windows by kind, as arrays, which take a tenth of the memory of lists."""
    text, size = read_text(stored), loading.get_window_tokens(stored)
    if content is None:
        held_out = corpus.build_corpus(text, None, corpus.HELD_OUT_TOKENS, size).held_out
        count = max_tokens and ceil_div(max_tokens, size)
        return {kind: [array("i", w) for w in held_out[kind][:count]] for kind in held_out}
    tokens = array("i", corpus.iterate_tokens(text, content[: max_tokens and 64 * max_tokens]))
    start = text.tokenizer.encode("").ids
    del tokens[max_tokens or len(tokens) :]
    if not (windows := [array("i", w) for w in corpus.split_windows(tokens, start, size)]):
        raise FlashStreamError(f"the text has {len(tokens)} tokens; give at least two to score")
    return {corpus.USER_TEXT_KIND: windows}


def _choose_trial(stored: StoredModel, options: PlanOptions) -> tuple[Trial, dict[str, Any]]:
    """Return the sparsest trial within `options.max_kl`, and its keys in the result."""
    if level := stored.find_calibration_level(options.max_kl):
        return Trial.from_level(stored, level), {"mode": "predicted"}
    plan = make_plan(stored, replace(options, context=None), CPU_ONLY)  # as a run would cache
    if tolerance := plan.skipping.expert_tolerance:
        fraction = plan.cached_expert_fraction
        trial = Trial(expert_rules=plan.skipping.experts, cached_fraction=fraction)
        return trial, {"mode": "cache-aware", "share": fraction, "leeway": tolerance}
    return Trial(), {"mode": "exact"}


def evaluate(
    root: Path, request: EvalRequest, progress: ProgressCallback = ignore_progress
) -> dict[str, Any]:
    """Return the metrics that `flashstream eval --json` prints."""
    stored, options = loading.open_store(root, request.budget, request.threads, request.mirrors)
    options = options.add_overhead(corpus.estimate_text_bytes(request.text))
    loading.prepare_steps(stored, loading.get_scoring_options(stored, options))
    kinds = _tokenize_windows(stored, request.text, request.max_tokens)
    windows = [(kind, window) for kind in kinds for window in kinds[kind]]
    trial, description = _choose_trial(stored, replace(options, max_kl=request.max_kl))
    results = {kind: QualityAccumulator() for kind in kinds}
    vocab_size = stored.architecture.vocab_size
    with ExitStack() as cleanup:
        scorer, reference = loading.create_scorer(stored, options, cleanup), None
        if request.reference:
            reference = _load_reference(request.reference, options.threads, cleanup)
        elif description["mode"] != "exact":
            reference = scorer.compute_logits
        for index, (kind, tokens) in enumerate(windows):
            window = tokens.tolist()
            progress("Scoring", index, len(windows))
            expected = reference(window) if reference else None
            if expected is not None and expected.shape[1] != vocab_size:
                sizes = f"{expected.shape[1]} tokens, and the store's has {vocab_size}"
                raise FlashStreamError(f"the vocabulary of {request.reference} has {sizes}")
            scorer.score_window(window, trial, expected, results[kind])
            del expected
    metrics = description | QualityAccumulator.merge(results.values()).compute_metrics()
    if not request.text:
        metrics["kinds"] = {kind: results[kind].compute_metrics() for kind in kinds}
    return metrics
