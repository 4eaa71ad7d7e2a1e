"""The prefill matmuls, against NumPy on the weights that the store's decoder gives."""

import numpy as np
import pytest
from ops_harness import load_library, open_harness, silu
from random_matrices import bind_random, make_layout

from flashstream.kernels.cuda.matmul.gemm import launch_experts, launch_rows
from flashstream.kernels.ops import FfnJob
from flashstream.store.buffers import Routes
from flashstream.store.encodings import ENCODINGS
from flashstream.store.layouts import BlockOrder, Matrix
from flashstream.utils.activations import Activation

FLOAT16_ERROR = 8e-3  # relative to the RMS of a row of the result


@pytest.fixture(scope="module")
def library():
    return load_library()


@pytest.fixture
def harness(library):
    with open_harness("cuda", library) as harness:
        yield harness


def multiply(harness, weights, values):
    x, y = harness.upload(values), harness.make_output(len(values), weights.layout.vector_count)
    chunks = int(weights.chunk_addresses[0]), weights.placement.chunk_bytes
    launch_rows(harness.device.context, weights, *chunks, y.width, x, y)
    return harness.read(y)


def assert_rows_close(actual, expected, tolerance=FLOAT16_ERROR):
    magnitudes = np.sqrt(np.mean(np.square(expected, dtype=np.float64), 1, keepdims=True))
    np.testing.assert_allclose(actual / magnitudes, expected / magnitudes, 0, tolerance)


def check_layout(harness, layout, token_count=19, tolerance=FLOAT16_ERROR):
    handles, weights = bind_random(harness, rows=layout)
    values = harness.make_values(token_count, layout.vector_length)
    expected = values.astype(np.float64) @ weights["rows"].T
    assert_rows_close(multiply(harness, handles["rows"], values), expected, tolerance)


@pytest.mark.parametrize("encoding", [name for name, e in ENCODINGS.items() if e.has_weights])
def test_every_encoding_matches_numpy(harness, encoding):
    tolerance = {"f32": 2e-5, "bf16": 1e-4}.get(encoding, FLOAT16_ERROR)
    check_layout(harness, make_layout(encoding, 80, 512, 32), tolerance=tolerance)


@pytest.mark.parametrize(
    ("encoding", "order"),
    [
        *((name, BlockOrder.PLAIN) for name in ("f16", "bf16", "q8", "Q4_K", "Q6_K", "MXFP4")),
        *((name, BlockOrder.LINES) for name in ("q4", "q4z")),
    ],
)
def test_other_orders_and_partial_tiles_match_numpy(harness, encoding, order):
    check_layout(harness, make_layout(encoding, 21, 556, 7, order=order))


@pytest.mark.parametrize("capability", [75, 86, 90])
@pytest.mark.parametrize(
    ("encoding", "rows_per_chunk"), [("Q4_K", 2), ("Q6_K", 16), ("IQ2_XS", 16), ("F8_E4M3", 16)]
)
def test_each_architecture_has_correct_tiles(harness, capability, encoding, rows_per_chunk):
    context = harness.device.context
    context.properties = context.properties._replace(capability=capability, is_interpreted=False)
    check_layout(harness, make_layout(encoding, 48, 512, rows_per_chunk), token_count=9)


def test_tokens_that_exceed_the_scratch_buffer_take_several_launches(harness):
    context = harness.device.context
    context.scratch = context.scratch[: 16 << 10]
    check_layout(harness, make_layout("q8", 32, 256, 32), token_count=70)


@pytest.mark.parametrize("encoding", ["bf16", "f32", "Q4_K"])
def test_each_token_has_its_own_range_and_overflow_propagates(harness, encoding):
    handles, weights = bind_random(harness, rows=make_layout(encoding, 80, 512, 32))
    values = harness.make_values(9, 512) * np.float32([[1e-30], [1e-7], [1e6], [1e30], *[[1]] * 5])
    values[6], values[7, 3], values[8, 500] = 0, np.nan, np.inf
    actual = multiply(harness, handles["rows"], values)
    assert_rows_close(actual[:6], values[:6] @ weights["rows"].T)
    assert not actual[6].any() and not np.isfinite(actual[7:]).any()


@pytest.mark.parametrize(("encoding", "length"), [("f32", 20), ("Q4_K", 256)])
def test_each_diagonal_block_takes_its_own_inputs(harness, encoding, length):
    layout = make_layout(encoding, 144, length, 32, block_rows=48)
    handles, weights = bind_random(harness, rows=layout)
    values = harness.make_values(11, 3, length)
    expected = np.einsum("tbi,bri->tbr", values, weights["rows"].reshape(3, 48, length))
    actual = multiply(harness, handles["rows"], values.reshape(11, -1))
    assert_rows_close(actual, expected.reshape(11, -1))


def make_routes(harness, experts, expert_count):
    """`experts` is [token, rank]. Return the routes, and each row's expert and token."""
    uses = np.argsort(experts.ravel(), kind="stable")
    row_experts, tokens = experts.ravel()[uses], uses // experts.shape[1]
    offsets = np.searchsorted(row_experts, np.arange(expert_count + 1))
    arrays = experts, np.zeros(experts.size), np.argsort(uses), tokens, offsets
    routes = Routes(experts.shape[1], *map(harness.upload_array, arrays), 0, 0, 0, 0)
    return routes, row_experts, tokens


@pytest.mark.parametrize(
    ("encodings", "activation"),
    [(["f32"], "relu2"), (["Q4_K"], "silu"), (["Q4_K", "q8"], "silu")],
)
def test_uneven_experts_match_numpy_and_absent_ones_are_skipped(harness, encodings, activation):
    expert_count, hidden_size, neuron_count, token_count = 5, 256, 48, 150
    up_rows = neuron_count * (2 if activation == "silu" else 1)
    part_rows = up_rows // len(encodings)
    handles, weights = bind_random(
        harness,
        **{
            name: make_layout(encoding, expert_count * part_rows, hidden_size, part_rows)
            for name, encoding in zip(("up", "gate"), encodings, strict=False)
        },
        down=make_layout(encodings[-1], expert_count * hidden_size, neuron_count, hidden_size),
        up_bias=Matrix("f32", expert_count, up_rows, 1),
        down_bias=Matrix("f32", expert_count, hidden_size, 1),
    )
    if gate := handles.pop("gate", None):
        handles["up"] = harness.ops.interleave_matrices(gate, handles["up"])
        weights["up"] = np.stack([weights["gate"], weights["up"]], 1)
    # Expert 0 has no rows, expert 1 has several tiles, and expert 3 has no address.
    experts = np.stack([np.full(token_count, 1), np.repeat([2, 3, 4], [1, 21, 128])], 1)
    routes, row_experts, tokens = make_routes(harness, experts, expert_count)
    values = harness.make_values(token_count, hidden_size)
    widths = hidden_size, up_rows, neuron_count, neuron_count, hidden_size
    tensors = [harness.make_output(experts.size, width) for width in widths]
    job = FfnJob(handles, Activation(activation), harness.upload(values), *tensors)
    addresses = handles["down"].chunk_addresses * (np.arange(expert_count) != 3)
    launch_experts(harness.device.context, job, routes, harness.upload_array(addresses))

    def apply_matrix(name, x):
        matrices = weights[name].reshape(expert_count, -1, x.shape[1])
        products = np.einsum("eoi,ri->reo", matrices, x) + weights[f"{name}_bias"]
        return products[np.arange(len(x)), row_experts]

    up = apply_matrix("up", values[tokens])
    hidden = silu(up[:, ::2]) * up[:, 1::2] if activation == "silu" else np.maximum(up, 0) ** 2
    actual, is_present = harness.read(job.y), row_experts != 3
    assert_rows_close(actual[is_present], apply_matrix("down", hidden)[is_present])
    assert np.isnan(actual[~is_present]).all()
