import numpy as np
import pytest
from ops_harness import sigmoid, softmax
from routing_reference import allocate_routes, check_routes

from flashstream.kernels.ops import RouterJob, RouterParams

SCORINGS = {
    "softmax": softmax,
    "sigmoid": sigmoid,
    "sqrt_softplus": lambda logits: np.sqrt(np.logaddexp(logits, 0)),
}


def check_route(harness, logits, params, experts, scales=1.0, **options):
    routes = allocate_routes(harness, *experts.shape, logits.shape[1])
    harness.ops.route(RouterJob(harness.upload(logits), params, **options), routes)
    weights = np.take_along_axis(SCORINGS[params.scoring](logits.astype(np.float64)), experts, 1)
    weights /= 1 if params.normalizes_over_all else weights.sum(1, keepdims=True)
    check_routes(harness, routes, experts, params.scale * scales * weights, logits.shape[1])


def select_top(scores, count):
    return np.argsort(-scores, kind="stable")[:, :count]


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("normalizes_over_all", [False, True])
def test_route_selects_the_top_experts_and_groups_their_rows(harness, scoring, normalizes_over_all):
    logits, bias = (
        3 * harness.make_values(3, 6) - 2,
        harness.make_values(6) * (scoring != "softmax"),
    )
    params = RouterParams(scoring, normalizes_over_all, 2.5, selection_bias=harness.bind(bias))
    check_route(harness, logits, params, select_top(SCORINGS[scoring](logits) + bias, 2))


@pytest.mark.parametrize("token_count", [1, 8, 9, 530])
def test_route_takes_any_token_count_and_breaks_ties_by_index(harness, token_count):
    logits = harness.make_values(token_count, 128).round(1)
    check_route(harness, logits, RouterParams(), select_top(logits, 8))


def test_route_limits_the_groups(harness):
    logits, bias = harness.make_values(20, 30), harness.make_values(30) / 4
    groups = (sigmoid(logits) + bias).reshape(20, 5, 6)
    for scores, top in zip(groups, select_top(np.sort(groups)[..., -2:].sum(-1), 5), strict=True):
        scores[top[2:]] = -np.inf
    params = RouterParams("sigmoid", False, 1.0, 5, 2, harness.bind(bias))
    check_route(harness, logits, params, select_top(groups.reshape(20, 30), 5))


def test_bonuses_change_only_the_selection_and_expert_scales_only_the_weights(harness):
    (logits, bonuses), scales = harness.make_values(2, 3, 6), harness.make_values(6)
    experts = select_top(logits + bonuses, 2)
    params = RouterParams(selection_bias=None, expert_scales=harness.bind(scales))
    check_route(harness, logits, params, experts, scales[experts], logit_bonuses=bonuses)


def test_fixed_experts_may_repeat_and_invalid_ones_become_zero(harness):
    ids = harness.upload(np.array([[9, 4, 1], [9, 3, 3], [9, 6, np.nan]])).slice_columns(1, 2)
    experts, params = np.array([[4, 1], [3, 3], [0, 0]]), RouterParams("sqrt_softplus")
    check_route(harness, harness.make_values(3, 6), params, experts, fixed_expert_ids=ids)
