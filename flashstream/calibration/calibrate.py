"""`flashstream calibrate`: determine which weights a model can skip, and at what cost."""

from pathlib import Path

from flashstream.architecture import Architecture
from flashstream.calibration import calibrate_experts as experts
from flashstream.calibration import calibrate_neurons as neurons
from flashstream.calibration.corpus import HELD_OUT_TOKENS, build_corpus, estimate_text_bytes
from flashstream.calibration.job import CalibrationJob
from flashstream.calibration.loading import open_store, prepare_steps
from flashstream.errors import UnsupportedError
from flashstream.model import read_text
from flashstream.store.manifest import StorePart
from flashstream.store.writer import StoreWriter
from flashstream.systems import machine
from flashstream.utils.progress import ProgressCallback, ignore_progress


def _require_supported(model: Architecture) -> None:
    if any(ffn.router.scoring != "softmax" for ffn in model.routed_ffns.values()):
        reason = "favouring cached experts needs a softmax router"
    elif not (model.routed_ffns or model.has_plain_layers):
        reason = "predictors need an FFN in every layer, and only one hidden state between layers"
    else:
        return
    raise UnsupportedError(f"{model.family} cannot be calibrated: {reason}. It runs exactly.")


def calibrate(
    root: Path,
    user_text: str | None = None,
    budget: int | None = None,
    threads: int | None = None,
    token_count: int = HELD_OUT_TOKENS,
    progress: ProgressCallback = ignore_progress,
    mirrors: list[Path] | None = None,
) -> StorePart:
    stored, options = open_store(root, budget, threads, mirrors)
    options, model = options.add_overhead(estimate_text_bytes(user_text)), stored.architecture
    _require_supported(model)
    if model.routed_ffns:
        prepare_steps(stored, experts.get_measuring_options(stored, options))
    else:
        prepare_steps(neurons.assume_reordered(stored), *neurons.get_step_options(stored, options))
    corpus = build_corpus(read_text(stored), user_text, token_count, model.max_context)
    machine.release_startup_memory()
    with StoreWriter(root) as writer:
        if model.routed_ffns:
            settings = experts.CACHED_FRACTIONS, experts.TOLERANCES
            job = CalibrationJob(writer, stored, corpus, progress, settings)
            return experts.calibrate_experts(job, options)
        job = CalibrationJob(writer, stored, corpus, progress, settings=())
        return neurons.calibrate_neurons(job, options)
