"""What both calibrations share: the resumable store part, and the measurement of quality."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from flashstream.calibration.corpus import Corpus
from flashstream.calibration.journal import ResumeJournal
from flashstream.calibration.quality import QualityAccumulator
from flashstream.calibration.scoring import Scorer, Trial
from flashstream.errors import FlashStreamError
from flashstream.planning.stored_model import StoredModel
from flashstream.store.layouts import Table
from flashstream.store.manifest import PREDICTORS, WEIGHTS, StorePart, compute_digest
from flashstream.store.writer import StoreWriter
from flashstream.utils.progress import ProgressCallback

QualityByKind = dict[str, QualityAccumulator]  # for each kind of held-out text


class CalibrationJob:
    """Begins the predictors part, or resumes one for the same weights, corpus and settings."""

    def __init__(
        self,
        writer: StoreWriter,
        stored: StoredModel,
        corpus: Corpus,
        progress: ProgressCallback,
        settings: Sequence[Any],
    ) -> None:
        self.writer, self._stored, self.corpus, self.progress = writer, stored, corpus, progress
        weights_hash = stored.weights.content_hash
        if writer.parts[WEIGHTS].content_hash != weights_hash:
            raise FlashStreamError(f"the weights in {writer.root} changed; run calibrate again")
        writer.begin_part(PREDICTORS, compute_digest([weights_hash, corpus.to_fields(), *settings]))
        self.scratch_directory = writer.root / writer.part.directory / "unfinished"
        self.scratch_directory.mkdir(parents=True, exist_ok=True)
        self.journal = ResumeJournal(self.scratch_directory / "journal.json")
        tables = map(Table.from_fields, self.journal.get("tables", []))
        if not all(writer.resume_table(table) for table in tables):
            self.journal.clear()

    def get_stored_model(self) -> StoredModel:
        """Return the store's current state, with any reordered neurons and new tables."""
        info = {"weights": self._stored.weights.content_hash, "levels": []}
        parts = {**self.writer.parts, PREDICTORS: replace(self.writer.part, info=info)}
        return replace(self._stored, parts=parts)

    def save_progress(self, **entries: Any) -> None:
        """Add `entries` and the tables written so far to the journal, as a point to resume from."""
        tables = [entry.table.to_fields() for entry in self.writer.part.entries.values()]
        self.journal.update(**entries, tables=tables)

    def measure_trials(self, scorer: Scorer, trials: Sequence[Trial]) -> list[QualityByKind]:
        """Measure each of `trials` against the exact logits on the held-out text."""
        held_out = self.corpus.held_out
        results = [{kind: QualityAccumulator() for kind in held_out} for _ in trials]
        for kind, saved_trials in self.journal.get("tallies", {}).items():
            for result, fields in zip(results, saved_trials, strict=True):
                result[kind] = QualityAccumulator.from_fields(fields)
        windows = [(kind, window) for kind in held_out for window in held_out[kind]]
        for index in range(self.journal.get("windows", 0), len(windows)):
            self.progress("Measuring quality", index, len(windows))
            kind, tokens = windows[index]
            exact_logits = scorer.compute_logits(tokens)
            for trial, result in zip(trials, results, strict=True):
                scorer.score_window(tokens, trial, exact_logits, result[kind])
            del exact_logits
            saved = {kind: [result[kind].to_fields() for result in results] for kind in held_out}
            self.save_progress(windows=index + 1, tallies=saved)
        return results

    def commit(self, info: dict[str, Any]) -> StorePart:
        shutil.rmtree(self.scratch_directory)
        return self.writer.commit({"weights": self._stored.weights.content_hash, **info})


def summarize_quality(result: QualityByKind) -> dict[str, Any]:
    """Return a trial's manifest entry. The worst kind of text sets its `kl_bound`."""
    return {
        "kinds": {kind: quality.compute_metrics() for kind, quality in result.items()},
        "kl_bound": max(quality.kl_bound for quality in result.values()),
    }
