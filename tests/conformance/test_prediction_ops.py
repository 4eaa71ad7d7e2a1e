"""The probabilities that early logits give, and what training on the true routes does to them."""

import numpy as np
import pytest
from routing_reference import allocate_routes

from flashstream.kernels.expert_table import LOADED
from flashstream.kernels.ops import RouterJob, RouterParams
from flashstream.kernels.prediction_table import PredictedLayer, PredictionTable
from flashstream.streaming.expert_cache import ExpertCache

EXPERT_COUNT, TOP_K = 100, 4

pytestmark = pytest.mark.parametrize("harness", ["cpu"], indirect=True)


class Estimator:
    def __init__(self, harness):
        self.harness, self.ops = harness, harness.ops.predictions
        self.cache = ExpertCache(harness.ops._library, [EXPERT_COUNT], [])
        self.table = PredictionTable([PredictedLayer(TOP_K, self.cache.tables[0])], 1)
        self.ops.bind_router(self.table.estimators[0], RouterParams())
        self.routes = allocate_routes(harness, 1, TOP_K, EXPERT_COUNT)
        self.logits = harness.make_output(4, EXPERT_COUNT)

    def upload(self, rows):
        for index, row in enumerate(np.atleast_2d(rows).astype(np.float32)):
            self.harness.device.write_array(self.logits.slice_rows(index, 1).address, row)
        return self.logits.slice_rows(0, index + 1)

    def predict(self, logits, **options):
        job = self.table.create_job(0, 0, self.upload(logits))
        self.ops.predict_experts(job._replace(**options))
        self.harness.device.synchronize()
        return self.cache.records["probability"].copy()

    def train(self, logits):
        self.harness.ops.route(job := RouterJob(self.upload(logits), RouterParams()), self.routes)
        self.ops.update_estimators(self.table.estimators[0], self.routes, 1, job.logits)
        self.harness.device.synchronize()

    def run_tokens(self, early_logits, true_logits):
        """Return the probabilities and the selections [token, expert] of the second half."""
        probabilities = []
        for early, true in zip(early_logits, true_logits, strict=True):
            probabilities.append(self.predict(early))
            self.train(true)
        is_selected = true_logits >= np.sort(true_logits)[:, -TOP_K, None]
        return np.split(np.array(probabilities), 2)[1], np.split(is_selected, 2)[1]


@pytest.mark.parametrize("noise", [0.05, 0.6])
def test_probabilities_are_calibrated_for_missing_experts(harness, noise):
    estimator, popularity = Estimator(harness), np.linspace(1, -1, EXPERT_COUNT)
    estimator.cache.load_state[:20] = LOADED
    true = popularity + harness.make_values(2000, EXPERT_COUNT)
    early = true + noise * harness.make_values(*true.shape)
    probabilities, is_selected = (a[:, 20:] for a in estimator.run_tokens(early, true))
    for low, high in [(0.1, 0.5), (0.5, 0.8), (0.8, 1)]:
        is_in_bin = (low < probabilities) & (probabilities <= high)
        assert abs(probabilities[is_in_bin].mean() - is_selected[is_in_bin].mean()) < 0.08


def test_correction_removes_a_constant_error(harness):
    true = harness.make_values(600, EXPERT_COUNT)
    early = true + 0.4 * harness.make_values(EXPERT_COUNT)
    probabilities, is_selected = Estimator(harness).run_tokens(early, true)
    is_top = early[300:] >= np.sort(early[300:])[:, -TOP_K, None]
    assert is_selected[is_top].mean() < 0.75
    assert is_selected[probabilities > 0.5].mean() > 0.9


def test_tokens_combine_as_independent_events_with_their_weights(harness):
    estimator, logits = Estimator(harness), harness.make_values(3, EXPERT_COUNT)
    weights = np.array([1, 0.5, 0.25], np.float32)
    singles = np.array([estimator.predict(row) for row in logits])
    expected = 1 - np.prod(1 - weights[:, None] * singles, 0)
    actual = estimator.predict(logits, weights=weights.ctypes.data)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_a_speculative_prediction_trains_nothing(harness):
    estimator, (early, true) = Estimator(harness), harness.make_values(2, EXPERT_COUNT)
    initial = estimator.table.calibrations.copy()
    assert estimator.predict(early, is_speculative=True).argmax() == early.argmax()
    estimator.train(true)
    assert estimator.table.calibrations == initial


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30])
def test_an_overflow_leaves_the_parameters_finite(harness, value):
    estimator, logits = Estimator(harness), harness.make_values(EXPERT_COUNT)
    for overflowed in (np.where(logits > 1, value, logits), np.full(EXPERT_COUNT, value)):
        for early, true in [(overflowed, logits), (logits, overflowed), (logits, logits)]:
            probabilities = estimator.predict(early)
            estimator.train(true)
            assert np.all((probabilities >= 0) & (probabilities <= 1))
    assert np.isfinite(estimator.table.parameters).all()
    assert probabilities[logits.argmax()] > 0.5
