"""Calibrates a mixture of experts: each expert's contribution, and each tolerance's cost."""

from collections import deque
from contextlib import ExitStack
from itertools import product

import numpy as np

from flashstream.calibration.job import CalibrationJob, summarize_quality
from flashstream.calibration.loading import create_scorer, get_scoring_options
from flashstream.calibration.quality import QualityAccumulator
from flashstream.calibration.scoring import Scorer, Trial
from flashstream.calibration.stage import write_floats
from flashstream.decoder.probe import Probe
from flashstream.planning.expert_skipping import ExpertContributions
from flashstream.planning.options import PlanOptions
from flashstream.planning.stored_model import StoredModel
from flashstream.store.manifest import StorePart
from flashstream.store.roles import TableKey, TableRole
from flashstream.utils.sizes import MIB

CACHED_FRACTIONS = (0.15, 0.4, 0.7)
TOLERANCES = (0.06, 0.18, 0.3, 0.55)
WRITER_BYTES = 40 * MIB  # for zarr-python
PRIOR_USES = 3  # at the layer's median, which regularises rare experts
SAMPLE_INTERVAL = 8  # tokens, for the quantiles


def get_measuring_options(stored: StoredModel, options: PlanOptions) -> PlanOptions:
    """Return the options of the step that needs the most memory."""
    return get_scoring_options(stored, options.add_overhead(WRITER_BYTES))


def _measure_contributions(job: CalibrationJob, scorer: Scorer) -> ExpertContributions:
    """Measure output norms as root mean squares, which protect experts with rare large outputs."""
    routed, windows = scorer.decoder.architecture.routed_ffns, job.corpus.moment_windows
    row_of = {layer: row for row, layer in enumerate(routed)}
    expert_count = next(iter(routed.values())).router.expert_count
    squares, counts = np.zeros((2, len(routed), expert_count))
    sample = []

    def on_experts(layer: int, ids: np.ndarray, weights: np.ndarray, sizes: np.ndarray) -> None:
        row = row_of[layer]
        np.add.at(squares[row], ids, sizes**2)
        np.add.at(counts[row], ids, 1)
        sample.append((row, ids[::SAMPLE_INTERVAL].copy(), weights[::SAMPLE_INTERVAL].copy()))

    for index, tokens in enumerate(windows):
        job.progress("Sizing experts", index, len(windows))
        deque(scorer.run_passes(tokens, Probe(on_experts=on_experts)), 0)
    median = np.nanmedian(squares / np.where(counts, counts, np.nan), 1, keepdims=True)
    sizes = np.sqrt((squares + PRIOR_USES * median) / (counts + PRIOR_USES)).clip(1e-12)
    products = np.vstack([weights * sizes[row, ids] for row, ids, weights in sample])
    return ExpertContributions(sizes, np.quantile(products, np.linspace(0, 1, 101)))


def calibrate_experts(job: CalibrationJob, options: PlanOptions) -> StorePart:
    """Calibrate the routed layers. Any dense layers stay exact."""
    stored, cases = job.get_stored_model(), list(product(CACHED_FRACTIONS, TOLERANCES))
    with ExitStack() as cleanup:
        scorer = create_scorer(stored, options.add_overhead(WRITER_BYTES), cleanup)
        contributions = _measure_contributions(job, scorer)
        write_floats(job.writer, TableKey(TableRole.CONTRIBUTIONS), contributions.to_arrays())
        layers, trials = stored.architecture.routed_ffns, []
        for fraction, tolerance in cases:
            rules = dict(zip(layers, contributions.compute_skip_rules(tolerance), strict=True))
            trials.append(Trial(expert_rules=rules, cached_fraction=fraction))
        results = job.measure_trials(scorer, trials)
    entries = []
    for (fraction, tolerance), result in zip(cases, results, strict=True):
        total = QualityAccumulator.merge(result.values())
        miss_rate = total.expert_miss_count / total.expert_use_count
        # The manifest's keys for the cached fraction, the tolerance and the miss rate.
        case = {"share": fraction, "leeway": tolerance, "missed": miss_rate}
        entries.append(case | summarize_quality(result))
    return job.commit({"levels": [], "leeways": entries})
