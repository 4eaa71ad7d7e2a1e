"""The kernel that trains a layer's estimators online, on the routing of a batch's last token."""

from typing import Any

from numba import float32

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import FLOATS, Value, as_float_pointer, kernel_helper
from flashstream.kernels.cpu.moe.prediction import MAX_MARGIN, compute_probability, compute_scores
from flashstream.kernels.cpu.moe.prediction_records import (
    get_calibration,
    get_candidate,
    get_correction,
    get_error,
    get_estimator,
)
from flashstream.store.layouts import LANES

SLOW_RATE, FAST_RATE = 1 / 32, 1 / 2  # of moving averages, per token
WEIGHT_RATE = 1 / 32  # of the correction's normalised gradient descent, per token
CALIBRATION_RATE = 1 / 128  # per missing candidate
MAX_ERROR = 1e6  # a larger one, or NaN, is from a pass that overflowed, and is ignored
MIN_VARIANCE, MIN_SLOPE = 1e-10, 0.05


@v.vectorised
def _update_means(means: Value, scores: Value, count: Value) -> None:
    for index in v.loop(count, LANES):
        mean = v.load(FLOATS, means + index * 4)
        change = v.load(FLOATS, scores + index * 4) - mean
        change = v.select(v.absolute(change) < MAX_ERROR, change, 0.0)
        v.store(means + index * 4, v.fma(v.mask_lanes(change, count - index), SLOW_RATE, mean))


@kernel_helper
def _update_calibration(estimator: Any, selected: Any) -> None:
    """Take a step of logistic regression for each missing candidate.

    Only those are read, and they are selected less often than their margins suggest: an expert is
    missing because it is rarely used, so a high early score is more often an error.
    """
    calibration = get_calibration(estimator.calibration, 0)
    slope_gradient = intercept_gradient = float32(0)
    for index in range(estimator.candidate_count):
        candidate = get_candidate(estimator.candidates, index)
        if candidate.margin > -MAX_MARGIN and candidate.is_missing:
            error = -compute_probability(estimator, candidate.margin)
            for rank in range(estimator.top_k):
                error += float32(selected[rank] == candidate.expert)
            slope_gradient += error * candidate.margin
            intercept_gradient += error
    calibration.slope = max(calibration.slope + slope_gradient * CALIBRATION_RATE, MIN_SLOPE)
    calibration.intercept += intercept_gradient * CALIBRATION_RATE


@kernel_helper
def _add_sample(sums: Any, feature: float, residual: float) -> Any:
    return sums[0] + feature, sums[1] + feature * feature, sums[2] + feature * residual


@kernel_helper
def _compute_step(sums: Any, count: int, squared_residuals: float) -> float:
    """Return a weight's change, from its feature's `sums`. It is at most `WEIGHT_RATE` * 5."""
    energy = max(sums[1] - sums[0] * sums[0] / float32(count), float32(0))
    return WEIGHT_RATE * sums[2] / (energy + squared_residuals / 100 + MIN_VARIANCE)


@kernel_helper
def _update_correction(estimator: Any, scores: Any) -> None:
    """Errors are centred on their mean over the candidates, which does not affect the ranking."""
    count, mean_error, mean_residual = estimator.candidate_count, float32(0), float32(0)
    for index in range(count):
        candidate = get_candidate(estimator.candidates, index)
        error = scores[candidate.expert] - candidate.score
        mean_error += error / float32(count)
        mean_residual += (scores[candidate.expert] - candidate.corrected_score) / float32(count)
        if not abs(error) + abs(candidate.deviation) < MAX_ERROR:
            return
    if count < 2:
        return
    squares = float32(0)
    slow = fast = deviation = squares, squares, squares
    for index in range(count):
        candidate = get_candidate(estimator.candidates, index)
        residual = scores[candidate.expert] - candidate.corrected_score - mean_residual
        average = get_error(estimator.errors, candidate.expert)
        squares += residual * residual
        slow = _add_sample(slow, average.slow, residual)
        fast = _add_sample(fast, average.fast, residual)
        deviation = _add_sample(deviation, candidate.deviation, residual)
        error = scores[candidate.expert] - candidate.score - mean_error
        average.slow += (error - average.slow) * float32(SLOW_RATE)
        average.fast += (error - average.fast) * float32(FAST_RATE)
    correction = get_correction(estimator.correction, 0)
    correction.slow_weight += _compute_step(slow, count, squares)
    correction.fast_weight += _compute_step(fast, count, squares)
    correction.deviation_weight += _compute_step(deviation, count, squares)
    correction.sample_count = min(correction.sample_count + 1, 1 / SLOW_RATE)
    variance = max(squares / (count - 1), MIN_VARIANCE)
    correction.variance += (variance - correction.variance) / correction.sample_count


def update_estimators(
    depth: int,
    scratch: int,
    estimators: int,  # one layer's
    logits: int,  # float32 [expert], or 0 to update only the calibration
    selected_experts: int,  # int64 [rank]
) -> None:
    estimator = get_estimator(estimators, depth)
    if logits:
        compute_scores(estimator, logits, scratch)
        if depth == 0:
            _update_means(estimator.mean_scores, scratch, estimator.expert_count)
    if estimator.is_pending:
        estimator.is_pending = 0
        _update_calibration(estimator, v.as_int_pointer(selected_experts))
        if logits:
            _update_correction(estimator, as_float_pointer(scratch))
