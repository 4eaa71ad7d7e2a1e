"""Triton functions that select and weigh experts. Their tiles are [token, expert or rank]."""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.runtime.pointers import to_pointer

# Scores are compared as int32 keys: a warp reduces those in one instruction, and NaN has an order.
EXCLUDED_KEY, NAN_KEY = tl.constexpr(-0x7FFFFFFF), tl.constexpr(0x7FFFFFFF)


@triton.jit
def _flip_negative(bits):
    """Convert between a float's bits and an integer with the same order, in either direction."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _encode_keys(scores):
    keys = _flip_negative((scores + 0.0).to(tl.int32, bitcast=True))  # -0 becomes 0
    return tl.where(scores == scores, keys, NAN_KEY)


@triton.jit
def _decode_keys(keys):
    return _flip_negative(keys).to(tl.float32, bitcast=True)


@triton.jit
def _find_maximum(keys, experts):
    """Return each token's highest key, and the first expert that has it."""
    maxima = tl.max(keys, 1, keep_dims=True)
    return maxima, tl.min(tl.where(keys == maxima, experts, NAN_KEY), 1, keep_dims=True)


@triton.jit
def score_logits(logits, SCORING: tl.constexpr):
    """A softmax preserves order, so it is left to `compute_weights`."""
    if SCORING == "softmax":
        scores = logits
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(logits)
    else:
        u = tl.exp(-tl.abs(logits))
        logarithms = tl.where(u < 0.02, u * (1.0 - u * (0.5 - u / 3.0)), tl.log(1.0 + u))
        scores = tl.sqrt(tl.maximum(logits, 0.0) + logarithms)
    return scores


@triton.jit
def _mask_groups(
    keys, experts, GROUP_SIZE: tl.constexpr, GROUP_COUNT: tl.constexpr, TOP_GROUPS: tl.constexpr
):
    """Keep the `TOP_GROUPS` groups whose two best scores have the highest sum."""
    groups, group_keys = experts // GROUP_SIZE, tl.full(keys.shape, EXCLUDED_KEY, tl.int32)
    for group in range(GROUP_COUNT):
        members = tl.where(groups == group, keys, EXCLUDED_KEY)
        best_keys, best_experts = _find_maximum(members, experts)
        second_keys = tl.max(tl.where(experts == best_experts, EXCLUDED_KEY, members), 1)
        sums = _decode_keys(best_keys) + _decode_keys(second_keys[:, None])
        group_keys = tl.where(groups == group, _encode_keys(sums), group_keys)
    for _ in tl.static_range(TOP_GROUPS):
        best_groups = _find_maximum(group_keys, experts)[1] // GROUP_SIZE
        group_keys = tl.where(groups == best_groups, EXCLUDED_KEY, group_keys)
    return tl.where(group_keys == EXCLUDED_KEY, keys, EXCLUDED_KEY + 1)


@triton.jit
def select_top_experts(
    scores,
    experts,
    ranks,
    EXPERT_COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUP_COUNT: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
):
    """Return the experts [token, rank], which are valid and distinct whatever the `scores`."""
    keys = tl.where(experts < EXPERT_COUNT, _encode_keys(scores), EXCLUDED_KEY)
    if GROUP_COUNT > 1:
        keys = _mask_groups(keys, experts, EXPERT_COUNT // GROUP_COUNT, GROUP_COUNT, TOP_GROUPS)
    selected = tl.zeros((scores.shape[0], ranks.shape[1]), tl.int32)
    for rank in tl.static_range(TOP_K):
        best_experts = _find_maximum(keys, experts)[1]
        selected = tl.where(ranks == rank, best_experts, selected)
        keys = tl.where(experts == best_experts, EXCLUDED_KEY, keys)
    return selected


@triton.jit
def compute_weights(
    logits,  # [token, expert], with negative infinity as padding
    selected_logits,
    selected,
    is_use,
    expert_scales,
    SCORING: tl.constexpr,
    NORMALIZES_OVER_ALL: tl.constexpr,
):
    weights = score_logits(selected_logits, SCORING)
    if SCORING == "softmax":
        maxima = _decode_keys(tl.max(_encode_keys(logits), 1, keep_dims=True))
        weights = tl.exp(weights - maxima)
        if NORMALIZES_OVER_ALL:
            weights /= tl.sum(tl.exp(logits - maxima), 1, keep_dims=True)
    if not NORMALIZES_OVER_ALL:
        weights /= tl.sum(tl.where(is_use, weights, 0.0), 1, keep_dims=True)
    scales = to_pointer(expert_scales, tl.float32) + selected
    return weights * tl.load(scales, is_use & (expert_scales != 0), 1.0)
