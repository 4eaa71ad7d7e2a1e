"""A ReLU predictor that is less accurate than it was in calibration must not lose recall."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import tiny

from flashstream.calibration.loading import create_scorer, open_store
from flashstream.calibration.quality import QualityAccumulator
from flashstream.calibration.scoring import Trial

TOKENS = tiny.make_tokens(70)


@pytest.fixture(scope="module", params=[("opt", "none"), ("llama-relu", "q4")])
def score_predictors(request, calibrated):
    """Return a function from a change of each `PredictorSpec` to the metrics of `eval`."""
    stored, options = open_store(calibrated(*request.param), 1 << 30, None)
    predictors = Trial.from_level(stored, stored.find_calibration_level(9)).predictors
    with ExitStack() as cleanup:
        scorer = create_scorer(stored, options, cleanup)

        def score_predictors(change_spec):
            trial = Trial({n: change_spec(spec) for n, spec in predictors.items()})
            quality = QualityAccumulator()
            scorer.score_window(TOKENS, trial, scorer.compute_logits(TOKENS), quality)
            metrics = quality.compute_metrics()
            recalls, densities = (
                [n[key] for n in metrics["layers"]] for key in ("recall", "density")
            )
            return {"kl": metrics["kl"], "recall": min(recalls), "density": np.mean(densities)}

        yield score_predictors


def remove_audit(spec):
    return replace(spec, audit_table=None)


def add_errors(spec, standard_errors):
    base = spec.statistics.base + np.float32(standard_errors) * spec.statistics.slope
    return replace(spec, statistics=replace(spec.statistics, base=base))


def add_noise(spec):
    return add_errors(spec, np.random.default_rng(0).normal(0, 20, len(spec.cutoffs)))


def bias_scores(spec):
    return add_errors(spec, 10)


@pytest.mark.parametrize("degrade", [add_noise, bias_scores])
def test_the_audit_restores_recall(score_predictors, degrade):
    unaudited = score_predictors(lambda spec: remove_audit(degrade(spec)))
    audited = score_predictors(degrade)
    assert unaudited["recall"] < 0.95
    assert audited["recall"] > 0.99
    assert audited["kl"] < min(0.005, unaudited["kl"] / 5)


def test_the_audit_adds_few_neurons_to_an_accurate_prediction(score_predictors):
    unaudited, audited = score_predictors(remove_audit), score_predictors(lambda spec: spec)
    assert audited["density"] < 1.15 * unaudited["density"]
