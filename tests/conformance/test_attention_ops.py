"""`Ops.attend`, for a prefix, a few tokens that start inside a page, and then a single token."""

import numpy as np
import pytest
from attention_cases import AttentionCase

from flashstream.kernels.ops import AttentionParams

LENGTH, SPLIT, HEAD_COUNT, KV_HEAD_COUNT, HEAD_DIM, ROTARY_DIM = 45, 37, 4, 2, 32, 16
PARAMS = AttentionParams(HEAD_COUNT, KV_HEAD_COUNT, HEAD_DIM, 0.2, 1, 8192, rotary_dim=ROTARY_DIM)
SPAN_ENDS = [SPLIT + 3, LENGTH - 1, LENGTH]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"kv_bits": 8},
        {"head_count": 6, "head_dim": 40, "rotary_dim": 10},
        {"head_count": 2, "head_dim": 80, "rotary_dim": 0, "kv_bits": 8},
    ],
    ids=str,
)
def test_attend_matches_numpy(harness, changes):
    AttentionCase(harness, PARAMS._replace(**changes), LENGTH).check(SPAN_ENDS)


@pytest.mark.parametrize("kv_bits", [16, 8])
def test_head_norms_are_applied_before_rope(harness, kv_bits):
    names = "query_norm", "key_norm", "value_norm"
    norms = {name: 1 + harness.make_values(HEAD_DIM) / 4 for name in names}
    params = PARAMS._replace(kv_bits=kv_bits, norm_epsilon=0.1)
    AttentionCase(harness, params, 20, **norms).check([16, 19, 20])


def test_attend_with_sinks_and_a_window_in_a_ring_of_pages(harness):
    sinks = harness.make_values(HEAD_COUNT)
    case = AttentionCase(harness, PARAMS._replace(window=7), 135, sinks=sinks)
    case.block_table[1, 3:] = case.block_table[1, :2]
    case.check([70, 131, 134, 135])


def test_attend_reads_another_layers_cache(harness):
    case = AttentionCase(harness, PARAMS, LENGTH)
    case.run([LENGTH])
    case.qkv[:, :HEAD_COUNT] *= -1
    case.check(SPAN_ENDS, writes_kv=False)


def test_an_8_bit_cache_omits_large_biases(harness):
    bias = np.zeros((HEAD_COUNT + 2 * KV_HEAD_COUNT, HEAD_DIM), np.float32)
    bias[HEAD_COUNT:, 3::7] = 12 * harness.make_values(2 * KV_HEAD_COUNT, 5)
    params = PARAMS._replace(kv_bits=8, removes_key_bias=True, removes_value_bias=True)
    AttentionCase(harness, params, LENGTH, qkv_bias=bias).check(SPAN_ENDS)


@pytest.mark.parametrize("head", [HEAD_COUNT, HEAD_COUNT + KV_HEAD_COUNT], ids=["key", "value"])
def test_a_float16_overflow_becomes_nan(harness, head):
    case = AttentionCase(harness, PARAMS, LENGTH)
    case.qkv[SPLIT, head, -1] = -1e5
    assert np.isnan(case.run(SPAN_ENDS)[SPLIT:]).any(1).all()


def test_an_8_bit_cache_has_the_range_of_float32(harness):
    case = AttentionCase(harness, PARAMS._replace(kv_bits=8, scale=0.2e-14), LENGTH)
    case.qkv *= 1e7
    np.testing.assert_allclose(case.run(SPAN_ENDS), case.compute_expected(), atol=0.04e7)
