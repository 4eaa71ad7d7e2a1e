"""Interactive conversion: a progress bar, notes, and calibration of ReLU models."""

import shlex
import time
from dataclasses import dataclass
from pathlib import Path

from flashstream.checkpoint.convert import convert
from flashstream.checkpoint.dry_run import predict_store_part
from flashstream.checkpoint.footprint import fit_thread_count
from flashstream.checkpoint.provenance import is_verified
from flashstream.checkpoint.source import CheckpointSource
from flashstream.errors import BudgetError
from flashstream.library.entries import DEFAULT_QUANT
from flashstream.planning.options import PlanOptions
from flashstream.planning.stored_model import StoredModel
from flashstream.store.layouts import ceil_div, round_up
from flashstream.store.manifest import WEIGHTS, StorePart
from flashstream.store.roles import TableRole
from flashstream.systems import machine
from flashstream.utils.hub_names import QUANTS
from flashstream.utils.sizes import MIB, format_size
from flashstream.utils.terminal import START_TIME, ProgressBar, print_note

MAX_WRITER_THREADS = 4


def make_weightless_model(source: CheckpointSource, quant: str) -> StoredModel:
    """Describe the store that `source` would convert to, without reading weights."""
    return StoredModel(Path(), {WEIGHTS: predict_store_part(source, quant)})


def get_min_conversion_budget(source: CheckpointSource) -> int:
    try:
        fit_thread_count(0, 1, [source.path])
    except BudgetError as error:
        return error.minimum
    return 0


def get_min_inference_budget(source: CheckpointSource, quant: str, options: PlanOptions) -> int:
    from flashstream.assembly import CPU_ONLY
    from flashstream.planning.planner import compute_min_budget

    min_budget = compute_min_budget(make_weightless_model(source, quant), options, CPU_ONLY)
    return round_up(min_budget, MIB)


@dataclass(frozen=True)
class ConvertOptions:
    """The options of `convert`."""

    quant: str = DEFAULT_QUANT
    budget: int | None = None
    threads: int | None = None
    force: bool = False
    draft: str | None = None
    lora: str | None = None
    base_store: Path | None = None
    verify: bool = True

    def convert(self, source: CheckpointSource, store: Path, bar: ProgressBar) -> StorePart:
        writer_count = self.threads or min(machine.get_default_thread_count(), MAX_WRITER_THREADS)
        options = self.draft, self.lora, self.budget, self.base_store, self.verify
        with bar:
            return convert(source, store, self.quant, self.force, writer_count, bar, *options)


def _describe_quant(label: str, source_quant: str | None) -> str:
    if label == source_quant:
        return f"{label} as it came"
    if source_quant and label in QUANTS:
        return f"{label}, from {source_quant}"
    return f"{label} (the default)" if label == DEFAULT_QUANT else label


def format_summary(store: Path, part: StorePart) -> str:
    size, seconds = format_size(part.nbytes), time.perf_counter() - START_TIME
    label = _describe_quant(part.info["quant"], part.info["source_quant"])
    text = f"{store} holds {part.info['name']}: {size}, quant {label}, in {seconds:.1f} s"
    if skipped := part.info.get("skipped"):
        text += f"\nSkipped, as no part of the text model: {', '.join(skipped)}."
    return text


def _has_tokenizer(part: StorePart) -> bool:
    return any(entry.table.role is TableRole.TOKENIZER for entry in part.entries.values())


def print_limitations(part: StorePart) -> None:
    if is_verified(part.info) is False:
        print_note("This store has not been verified against the Hub's SHA-256.")
    if unused := part.info["text"].get("unused_settings"):
        print_note(f"FlashStream does not apply these generation settings: {', '.join(unused)}.")
    if not _has_tokenizer(part):
        print_note(
            "The checkpoint has no tokenizer, so this store takes only token ids, from Python."
        )
    elif not part.info["text"]["chat_template"]:
        print_note("The checkpoint has no chat template, so the model will continue text as it is.")


def add_predictors(store: Path, budget: int | None, threads: int | None) -> StorePart | None:
    """Calibrate a ReLU model that has no predictors. Return the new part, if any."""
    stored = StoredModel.open(store)
    needs_predictors = stored.architecture.has_exact_zeros and stored.predictors is None
    if not (needs_predictors and _has_tokenizer(stored.weights)):
        return None
    from flashstream.calibration.calibrate import calibrate

    try:
        with ProgressBar() as bar:
            return calibrate(store, budget=budget, threads=threads, progress=bar)
    except BudgetError as error:
        print_note(
            "The store works, without predictors: the memory budget is too small to fit them. "
            f"To add them, run: flashstream calibrate {shlex.quote(str(store))} --memory "
            f"{ceil_div(error.minimum, MIB)}M"
        )
    return None
