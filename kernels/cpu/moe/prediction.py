"""The kernels that turn early router logits into the probabilities that experts are selected."""

import math
from typing import Any

from numba import float32, int64

from flashstream.kernels.cpu.cache.lookup import store_predictions
from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import (
    FLOATS,
    Strided,
    Value,
    Variable,
    as_float_pointer,
    as_int_pointer,
    kernel_helper,
)
from flashstream.kernels.cpu.moe.arrays import get_expert
from flashstream.kernels.cpu.moe.maxima import find_max, select_top
from flashstream.kernels.cpu.moe.prediction_records import (
    get_calibration,
    get_candidate,
    get_correction,
    get_error,
    get_estimator,
)
from flashstream.kernels.cpu.moe.routing import mask_groups, score_logits
from flashstream.kernels.cpu.pointwise import clear_floats, sigmoid
from flashstream.kernels.cpu.runtime import abi
from flashstream.kernels.expert_table import LOADED
from flashstream.kernels.prediction_table import CANDIDATE_RECORD
from flashstream.store.layouts import LANES

MAX_MARGIN = 6.0  # in standard deviations. A candidate that far below the cutoff has probability 0.
_SEARCH_STEPS = 24
_CANDIDATE_BYTES = CANDIDATE_RECORD.itemsize


@kernel_helper
def compute_scores(estimator: Any, logits: int, scores: int) -> None:
    """Write the scores by which the router ranks the experts. `scores` may be `logits`."""
    params = as_int_pointer(estimator.router_params)
    score_logits(
        logits, estimator.expert_count, params[abi.SCORING], params[abi.CHOICE_BIAS], scores
    )


def _emit_count_above(values: Value, count: Value, cutoff: Value) -> Value:
    total = Variable(v.constant(FLOATS, 0).view(v.I32))
    for index in v.loop(count, LANES):
        lanes = v.mask_lanes(v.load(FLOATS, values + index * 4), count - index, -math.inf)
        total.set(total.get() + (lanes.coerce(cutoff) < lanes).cast("zext", v.I32))
    return v.reduce_lanes([total.get()])[0].cast("zext", v.I64)


_count_above = v.vectorised(_emit_count_above, int64)


@kernel_helper
def _find_cutoff(scores: int, count: int, max_count: int) -> float:
    """Return a value that at most `max_count` of the `scores` exceed, and nearly that many."""
    if count <= max_count:
        return float32(-math.inf)
    high, distance, is_bracketed = find_max(scores, count), float32(1), False
    for _ in range(_SEARCH_STEPS):
        excess = _count_above(scores, count, high - distance) - max_count
        if excess <= 0:
            high -= distance
            if excess >= -(max_count // 16):
                break
        is_bracketed |= excess > 0
        distance *= float32(0.5 if is_bracketed else 2)
    return high


@kernel_helper
def _list_candidates(estimator: Any, scores: int, scratch: int, candidates: int) -> int:
    """List the experts of the best `scores`, and return their count."""
    count, cutoff = 0, _find_cutoff(scores, estimator.expert_count, estimator.max_candidates)
    for expert in range(estimator.expert_count):  # with no branch, which would be mispredicted
        as_int_pointer(scratch)[count] = expert
        count += as_float_pointer(scores)[expert] > cutoff
    count = min(count, estimator.max_candidates)
    for index in range(count):
        get_candidate(candidates, index).expert = as_int_pointer(scratch)[index]
    return count


@kernel_helper
def _copy_candidates(deeper: Any, candidates: int) -> int:
    for index in range(deeper.candidate_count):
        get_candidate(candidates, index).expert = get_candidate(deeper.candidates, index).expert
    return deeper.candidate_count


@kernel_helper
def _correct_scores(estimator: Any, candidates: int, count: int, scores: Any) -> None:
    """Give the candidates their `scores` [expert], with and without the correction."""
    correction = get_correction(estimator.correction, 0)
    for index in range(count):
        candidate = get_candidate(candidates, index)
        expert, error = candidate.expert, get_error(estimator.errors, candidate.expert)
        candidate.score = scores[expert]
        candidate.deviation = scores[expert] - as_float_pointer(estimator.mean_scores)[expert]
        candidate.corrected_score = (
            candidate.score
            + correction.slow_weight * error.slow
            + correction.fast_weight * error.fast
            + correction.deviation_weight * candidate.deviation
        )


@kernel_helper
def _gather_scores(
    estimator: Any, candidates: int, count: int, workspace: Any, scores: Any
) -> None:
    """Write `scores` [candidate]: the corrected ones, or -inf outside the selected groups."""
    params = as_int_pointer(estimator.router_params)
    for index in range(count):
        scores[index] = get_candidate(candidates, index).corrected_score
    if params[abi.GROUPS] > 1:
        for expert in range(estimator.expert_count):
            workspace[expert] = -math.inf
        for index in range(count):
            workspace[get_candidate(candidates, index).expert] = scores[index]
        mask_groups(
            workspace, estimator.expert_count, params[abi.GROUPS], params[abi.GROUPS_PER_TOKEN]
        )
        for index in range(count):
            scores[index] = workspace[get_candidate(candidates, index).expert]


@kernel_helper
def _compute_margins(estimator: Any, candidates: int, count: int, scratch: int) -> None:
    """Compare each candidate's corrected score with the `top_k`-th best of the others."""
    top_k, ranking = estimator.top_k, as_int_pointer(scratch)
    scores_address = scratch + 8 * (top_k + 1)
    scores, workspace = as_float_pointer(scores_address), scores_address + 4 * count
    _gather_scores(estimator, candidates, count, as_float_pointer(workspace), scores)
    last_selected = best_rejected = float32(-math.inf)
    if count > top_k:
        select_top(scores_address, count, top_k + 1, workspace, ranking)
        last_selected, best_rejected = scores[ranking[top_k - 1]], scores[ranking[top_k]]
    scale = float32(1) / v.scalar_sqrt(get_correction(estimator.correction, 0).variance)
    for index in range(count):
        rival = last_selected if scores[index] < last_selected else best_rejected
        margin = (scores[index] - rival) * scale
        get_candidate(candidates, index).margin = (
            min(margin, MAX_MARGIN) if margin > -MAX_MARGIN else -MAX_MARGIN
        )


@kernel_helper
def compute_probability(estimator: Any, margin: float) -> float:
    calibration = get_calibration(estimator.calibration, 0)
    return sigmoid(calibration.slope * margin + calibration.intercept)


def estimate_probabilities(
    task: int,
    scratch: int,
    estimators: Strided,  # by layer
    token_count: int,
    logit_rows: Strided,  # [layer * token, expert]
    refined_count: int,
    is_speculative: int,
) -> None:
    """Replace row `task` of the logits by the probabilities that its token selects the experts."""
    layer, token = divmod(task, token_count)
    address, row = v.get_row(estimators, layer), v.get_row(logit_rows, task)
    estimator, is_recorded = (
        get_estimator(address, 0),
        token + 1 == token_count and not is_speculative,
    )
    candidates = estimator.candidates if is_recorded else scratch
    scratch += estimator.max_candidates * _CANDIDATE_BYTES
    compute_scores(estimator, row, row)
    if layer < refined_count:
        count = _copy_candidates(get_estimator(address, 1), candidates)
    else:
        count = _list_candidates(estimator, row, scratch, candidates)
    _correct_scores(estimator, candidates, count, as_float_pointer(row))
    _compute_margins(estimator, candidates, count, scratch)
    clear_floats(row, estimator.expert_count)
    for index in range(count):
        candidate = get_candidate(candidates, index)
        if candidate.margin > -MAX_MARGIN:
            record = get_expert(estimator.expert_records, candidate.expert)
            candidate.is_missing = record.load_state != LOADED
            as_float_pointer(row)[candidate.expert] = compute_probability(
                estimator, candidate.margin
            )
    if is_recorded:
        estimator.candidate_count, estimator.is_pending = count, 1


@v.vectorised
def _add_independent(totals: Value, probabilities: Value, weight: Value, count: Value) -> None:
    """Update the probabilities `totals` that any event occurs, with independent new events."""
    for offset in v.loop(count * 4, v.REGISTER_BYTES):
        total, added = (
            v.load(FLOATS, totals + offset),
            v.load(FLOATS, probabilities + offset) * weight,
        )
        v.store(totals + offset, total + added - total * added)


def publish_probabilities(
    task: int,
    scratch: int,
    estimators: Strided,
    token_count: int,
    probabilities: Strided,  # [layer * token, expert]
    weights: int,  # 0, or float32 [token]
) -> None:
    """Give the cache the probabilities that any token selects the experts of layer `task`."""
    estimator = get_estimator(v.get_row(estimators, task), 0)
    clear_floats(scratch, estimator.expert_count)
    for token in range(token_count):
        weight = as_float_pointer(weights)[token] if weights else float32(1)
        row = v.get_row(probabilities, task * token_count + token)
        _add_independent(scratch, row, weight, estimator.expert_count)
    store_predictions(estimator.cache_layer, scratch)


def publish_fixed_experts(
    task: int,
    scratch: int,
    expert_ids: Strided,  # float32 [token, rank]
    token_count: int,
    top_k: int,
    expert_count: int,
    cache_layer: int,
) -> None:
    """Give the cache probability 1 for the experts that a hash table selects."""
    clear_floats(scratch, expert_count)
    for token in range(token_count):
        for rank in range(top_k):
            expert = as_float_pointer(v.get_row(expert_ids, token))[rank]
            as_float_pointer(scratch)[int(expert) if 0 <= expert < expert_count else 0] = 1
    store_predictions(cache_layer, scratch)
