import numpy as np
import pytest
from ops_harness import sigmoid, silu, softmax

from flashstream.kernels.ops import DeltaNetParams
from flashstream.kernels.optional_ops import ConvolutionParams, ScanParams, SinkhornParams

LENGTH, TAP_COUNT, DIM, STATE_OFFSET = 6, 3, 16, 256


def make_spans(harness):
    """Return spans that start a state, run a discarded branch from it, and advance it in place."""
    state = harness.allocate_page()
    steps = ([0, 1, 2], 0, state), ([5], state, 0), ([3, 4, 5], state, state)
    return [harness.make_recurrent_span(*step) for step in steps]


def convolve(x, taps, dilation=1):
    padded = np.pad(x, (((TAP_COUNT - 1) * dilation, 0), (0, 0)))
    return sum(padded[index * dilation :][: len(x)] * tap for index, tap in enumerate(taps))


def softplus(x):
    return np.log1p(np.exp(x))


@pytest.mark.parametrize(("interleaves_heads", "is_segmented"), [(False, False), (True, True)])
def test_delta_net_matches_numpy(harness, interleaves_heads, is_segmented):
    if is_segmented and harness.is_gpu:  # scratch memory then holds two tokens' channels
        context = harness.device.context
        context.scratch = context.scratch[: 2 * 4 * 8 * DIM]
        context.properties = context.properties._replace(is_interpreted=False)
    inputs, taps = (
        harness.make_values(LENGTH, 12 * DIM + 8),
        harness.make_values(TAP_COUNT, 8 * DIM),
    )
    decay, step_bias = -abs(harness.make_values(4)), harness.make_values(4)
    weights = map(harness.bind, (taps, decay, step_bias))
    params = DeltaNetParams(2, 4, DIM, DIM, TAP_COUNT, interleaves_heads, *weights, STATE_OFFSET)
    x, y = harness.upload(inputs), harness.make_output(LENGTH, 4 * DIM)
    for span in make_spans(harness):
        harness.ops.run_delta_net(params, x, span, y)

    heads = silu(convolve(inputs[:, : 8 * DIM], taps)).reshape(LENGTH, 8, DIM)
    heads[:, :4] /= np.sqrt((heads[:, :4] ** 2).sum(-1, keepdims=True) + 1e-6)
    key_heads = np.array([0, 1, 0, 1] if interleaves_heads else [0, 0, 1, 1])
    state, expected = np.zeros((4, DIM, DIM)), []
    for row, (b, a) in zip(heads, inputs[:, -8:].reshape(LENGTH, 2, 4), strict=True):
        query, key, value = row[key_heads] / DIM**0.5, row[2 + key_heads], row[4:]
        state *= np.exp(decay * softplus(a + step_bias))[:, None, None]
        correction = (value - np.einsum("hkv,hk->hv", state, key)) * sigmoid(b)[:, None]
        state += key[:, :, None] * correction[:, None]
        expected.append(np.einsum("hkv,hk->hv", state, query).ravel())
    harness.check(y, expected)


@pytest.mark.parametrize(("dilation", "applies_silu"), [(1, True), (2, False)])
def test_convolve_matches_numpy(harness, dilation, applies_silu):
    width = 272  # more channels than one task takes
    inputs, taps, bias = (harness.make_values(n, width) for n in (LENGTH, TAP_COUNT, 1))
    weights = harness.bind(taps), harness.bind(bias)
    params = ConvolutionParams(width, TAP_COUNT, dilation, *weights, applies_silu, STATE_OFFSET)
    x, y = harness.upload(inputs), harness.make_output(LENGTH, width)
    for span in make_spans(harness):
        harness.ops.convolutions.convolve(params, x, span, y)
    expected = convolve(inputs, taps, dilation) + bias
    harness.check(y, silu(expected) if applies_silu else expected)


def test_convolve_advances_through_more_rows_than_the_span_has(harness):
    """A speculative span's state rows include those of its ancestors."""
    inputs, taps = harness.make_values(70, DIM), harness.make_values(TAP_COUNT, DIM)
    params = ConvolutionParams(DIM, TAP_COUNT, 1, harness.bind(taps), None, False, STATE_OFFSET)
    span = harness.make_recurrent_span(range(70), 0, 0)._replace(max_row_count=1)
    y = harness.make_output(70, DIM)
    harness.ops.convolutions.convolve(params, harness.upload(inputs), span, y)
    harness.check(y, convolve(inputs, taps))


def test_scan_matches_numpy(harness):
    inputs, step_sizes = harness.make_values(LENGTH, 8, DIM), harness.make_values(LENGTH, 4)
    decay, step_bias, skip = -abs(harness.make_values(3, 4))
    params = ScanParams(4, DIM, DIM, 2, *map(harness.bind, (decay, step_bias, skip)), STATE_OFFSET)
    x, y = harness.upload(inputs.reshape(LENGTH, -1)), harness.make_output(LENGTH, 4 * DIM)
    for span in make_spans(harness):
        harness.ops.convolutions.scan(params, x, harness.upload(step_sizes), span, y)

    state, expected = np.zeros((4, DIM, DIM)), []
    for row, step in zip(inputs, softplus(step_sizes + step_bias), strict=True):
        heads, b, c = row[:4], row[4:6].repeat(2, 0), row[6:].repeat(2, 0)
        state *= np.exp(decay * step)[:, None, None]
        state += np.einsum("h,hd,hs->hds", step, heads, b)
        expected.append((np.einsum("hds,hs->hd", state, c) + skip[:, None] * heads).ravel())
    harness.check(y, expected)


def test_residual_stream_operators_match_numpy(harness):
    ops = harness.ops.streams
    streams, keys = harness.make_values(2, LENGTH, 3, DIM)
    values, gates = harness.make_values(LENGTH, DIM), harness.make_values(LENGTH, 3 + 9)
    x, y = harness.upload(streams.reshape(LENGTH, -1)), harness.make_output(LENGTH, DIM)
    weights = sigmoid(gates[:, :3, None])
    ops.reduce_streams(x, None, 0.0, y)
    harness.check(y, streams.sum(1))
    ops.reduce_streams(x, harness.upload(gates), 0.1, y)
    harness.check(y, (streams * (weights + 0.1)).sum(1))

    key_values = harness.upload(np.hstack([keys.reshape(LENGTH, -1), values]))
    y = harness.make_output(LENGTH, 3 * DIM)
    ops.gate_by_similarity(x, *key_values.split_columns(3 * DIM, DIM), y)
    scores = (streams * keys).sum(-1, keepdims=True) / DIM**0.5
    expected = sigmoid(np.sign(scores) * abs(scores) ** 0.5) * values[:, None]
    harness.check(y, expected.reshape(LENGTH, -1))

    ops.add_to_streams(x, harness.upload(values), harness.upload(gates), SinkhornParams(2, 0.01))
    matrices = softmax(gates[:, 3:].reshape(LENGTH, 3, 3)) + 0.01
    for axis in (1, 2, 1):
        matrices /= matrices.sum(axis, keepdims=True) + 0.01
    expected = np.einsum("tsi,tsd->tid", matrices, streams) + 2 * weights * values[:, None]
    harness.check(x, expected.reshape(LENGTH, -1))
