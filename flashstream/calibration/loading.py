"""Loads a store for calibration or scoring: on the CPU, exact, with a context of one window."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from flashstream.architecture import RoutedFfn
from flashstream.assembly import CPU_ONLY, assemble_decoder, load_kernels
from flashstream.calibration.corpus import WINDOW_TOKENS
from flashstream.calibration.scoring import Scorer
from flashstream.decoder.decoder import Decoder
from flashstream.planning.options import PlanOptions
from flashstream.planning.planner import compute_min_budget, make_plan
from flashstream.planning.stored_model import StoredModel
from flashstream.streaming.mirrors import MirrorNames, attach_mirrors
from flashstream.streaming.usage import load_usage_counts
from flashstream.systems import machine
from flashstream.utils.sizes import MIB


def get_window_tokens(stored: StoredModel) -> int:
    return min(WINDOW_TOKENS, stored.architecture.max_context)


def open_store(
    root: Path, budget: int | None, threads: int | None, mirrors: MirrorNames = None
) -> tuple[StoredModel, PlanOptions]:
    stored = load_usage_counts(attach_mirrors(StoredModel.open(root), mirrors))
    return stored, PlanOptions(
        budget=budget or machine.get_default_budget(),
        threads=machine.get_default_thread_count() if threads is None else threads,
        context=get_window_tokens(stored),
        max_kl=0,
        draft=False,
        device="cpu",
    )


def estimate_scoring_bytes(stored: StoredModel) -> int:
    """Estimate the size of a window's reference logits and of the temporary arrays."""
    model = stored.architecture
    ffns = (ffn.expert if isinstance(ffn, RoutedFfn) else ffn for ffn in model.distinct_ffns)
    width = max(ffn.neuron_count for ffn in ffns)
    return (WINDOW_TOKENS + 96) * model.vocab_size * 4 + WINDOW_TOKENS * width * 8 + 16 * MIB


def get_scoring_options(stored: StoredModel, options: PlanOptions) -> PlanOptions:
    return replace(options, stream_predictors=True).add_overhead(estimate_scoring_bytes(stored))


def prepare_steps(stored: StoredModel, *steps: PlanOptions) -> None:
    """Raise `BudgetError`, with the minimum for all `steps`, if the budget is too small for one.

    Then compile the kernels, before the tokenizer takes its memory.
    """
    largest = max(steps, key=lambda options: compute_min_budget(stored, options, CPU_ONLY))
    make_plan(stored, largest, CPU_ONLY)
    load_kernels(stored)
    machine.release_startup_memory()


def create_decoder(
    stored: StoredModel, options: PlanOptions, cleanup: ExitStack
) -> tuple[Decoder, Mapping[str, int]]:
    """Return a decoder, and the addresses of its compiled kernels."""
    plan, library = make_plan(stored, options, CPU_ONLY), load_kernels(stored)
    machine.release_startup_memory()
    return assemble_decoder(stored, plan, library, cleanup), library


def create_scorer(stored: StoredModel, options: PlanOptions, cleanup: ExitStack) -> Scorer:
    return Scorer(*create_decoder(stored, get_scoring_options(stored, options), cleanup))
