"""The decode matmuls and embeddings, against NumPy on the decoded weights."""

import numpy as np
import pytest
from gpu_drivers import HAS_GPU
from matmul_checks import list_forms, round_inputs
from ops_harness import load_library, open_harness, silu
from random_matrices import bind_random, make_layout

from flashstream.kernels.cpu.device import CAPABILITIES as CPU_CAPABILITIES
from flashstream.kernels.cuda.capabilities import CAPABILITIES
from flashstream.kernels.cuda.matmul.experts import run_experts
from flashstream.kernels.ops import FfnJob
from flashstream.store.buffers import Routes
from flashstream.store.encodings import ENCODINGS
from flashstream.store.layouts import BlockOrder, Matrix
from flashstream.utils.activations import Activation

WEIGHT_ENCODINGS = [name for name, encoding in ENCODINGS.items() if encoding.has_weights]
# One for each way to load and to decode, as a real GPU compiles a kernel for each case.
GPU_ENCODINGS = ["f32", "bf16", "q4", "q6", "Q4_K", "Q6_K", "IQ2_XS", "MXFP4", "F8_E4M3"]
FORMS = [
    (encoding, BlockOrder(form))
    for encoding in (GPU_ENCODINGS if HAS_GPU else WEIGHT_ENCODINGS)
    for form in list_forms(encoding)
    if form in BlockOrder
]
LENGTH = 600  # which ends within a tile and within a block


@pytest.fixture(scope="module")
def library():
    return load_library()


@pytest.fixture
def harness(library):
    with open_harness("cuda", library) as harness:
        yield harness


@pytest.fixture(params=["native", "compiled"][: 1 if HAS_GPU else 2])
def tiled_harness(request, harness):
    """The simulator runs both its own tiles and those of a real GPU."""
    context = harness.device.context
    if request.param == "compiled":
        context.properties = context.properties._replace(is_interpreted=False)
    return harness


def multiply(harness, weights, x):
    if isinstance(x, np.ndarray):
        x = harness.upload(x)
    y = harness.make_output(x.row_count, weights.layout.vector_count)
    packed = harness.ops.pack_input(x, weights, harness.make_output(x.row_count, x.width))
    harness.ops.matmul(weights, packed, y, 0, y.width)
    return harness.read(y)


def check_row_operators(harness, layout):
    handles, weights = bind_random(harness, rows=layout)
    values, y = harness.make_values(1, layout.vector_length), harness.make_output(3, LENGTH)
    harness.ops.embed_rows(handles["rows"], [21, 3], 2.0, [y.slice_rows(2, 1), y.slice_rows(0, 1)])
    # A GPU may fuse the scale's product with the bias's sum.
    np.testing.assert_allclose(
        harness.read(y)[::2], 2 * weights["rows"][[3, 21]], 0, 1e-7 * HAS_GPU
    )
    actual = multiply(harness, handles["rows"], values)
    if layout.descriptor.has_integer_levels:
        values = round_inputs(values, layout.block_format.sub_block_size)
    np.testing.assert_allclose(actual, values @ weights["rows"].T, atol=2e-5)


def test_capabilities_match_those_of_the_cpu():
    assert CAPABILITIES.encodings == set(WEIGHT_ENCODINGS)
    for name in ("operations", "activations", "kv_bits", "supports_mixed_gate_up"):
        assert getattr(CAPABILITIES, name) == getattr(CPU_CAPABILITIES, name)


@pytest.mark.parametrize(("encoding", "order"), FORMS)
def test_every_encoding_and_order_matches_the_numpy_decoder(harness, encoding, order):
    check_row_operators(harness, Matrix(encoding, 48, LENGTH, 16, order=order))


def test_custom_levels_match_the_numpy_decoder(harness):
    levels = tuple(range(-100, 108, 13))
    check_row_operators(harness, make_layout("Q4_1", 32, LENGTH, 16, levels=levels))


@pytest.mark.parametrize(("encoding", "rows_per_chunk"), [("bf16", 2), ("Q4_K", 16), ("Q4_K", 2)])
def test_a_token_has_the_same_bits_in_a_pass_of_any_size(tiled_harness, encoding, rows_per_chunk):
    harness, values = tiled_harness, tiled_harness.make_values(9, 2304)
    harness.device.context.is_repeatable = True
    handles, weights = bind_random(harness, rows=make_layout(encoding, 16, 2304, rows_per_chunk))
    outputs = multiply(harness, handles["rows"], values)
    np.testing.assert_allclose(outputs, values @ weights["rows"].T, atol=0.04)
    for rows in (slice(8, 9), slice(3, 5)):
        np.testing.assert_array_equal(
            multiply(harness, handles["rows"], values[rows]), outputs[rows]
        )


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_input_that_is_not_finite_affects_only_its_own_token(harness, value):
    handles, _ = bind_random(harness, rows=make_layout("Q4_K", 48, LENGTH, 16))
    (values := harness.make_values(3, LENGTH))[1, 77] = value
    values[2] = 0
    outputs = multiply(harness, handles["rows"], values)
    assert np.isfinite(outputs).sum(1).tolist() == [48, 0, 48]
    assert not outputs[2].any()


def test_an_output_may_share_its_rows_with_the_input_but_not_its_columns(harness):
    handles, weights = bind_random(harness, rows=make_layout("f32", 16, 32, 16))
    both = harness.upload(values := harness.make_values(2, 48))
    x, y = both.split_columns(32, 16)
    harness.ops.matmul(handles["rows"], x, y, 0, 16)
    harness.check(both, np.hstack([values[:, :32], values[:, :32] @ weights["rows"].T]))
    with pytest.raises(AssertionError, match="overlaps the output"):
        harness.ops.matmul(handles["rows"], x, both.slice_columns(16, 16), 0, 16)


def test_an_unaligned_input_gives_the_same_result(harness):
    handles, _ = bind_random(harness, rows=make_layout("Q4_K", 48, LENGTH, 16))
    values = harness.make_values(2, LENGTH + 1)
    actual = multiply(harness, handles["rows"], harness.upload(values).slice_columns(1, LENGTH))
    np.testing.assert_array_equal(actual, multiply(harness, handles["rows"], values[:, 1:]))


@pytest.mark.parametrize(("encoding", "length"), [("f16", 250), ("Q4_K", 256)])
def test_block_diagonal_rows_in_vram_and_ram_take_their_own_inputs(harness, encoding, length):
    layout = make_layout(encoding, 288, length, 32, block_rows=96)
    handles, weights = bind_random(harness, vram_chunk_count=4, rows=layout)
    values = harness.make_values(2, 3, length)
    expected = np.einsum("tbi,bri->tbr", values, weights["rows"].reshape(3, 96, length))
    actual = multiply(harness, handles["rows"], values.reshape(2, -1))
    np.testing.assert_allclose(actual, expected.reshape(2, -1), atol=0.03)


def test_interleaved_rows_of_two_encodings_are_uploaded_once(harness):
    gate, up = make_layout("Q4_K", 48, LENGTH, 16), make_layout("q8", 48, LENGTH, 16)
    handles, weights = bind_random(harness, vram_chunk_count=1, gate=gate, up=up)
    matrix, values = (
        harness.ops.interleave_matrices(*handles.values()),
        harness.make_values(1, LENGTH),
    )
    expected = values @ np.stack([*weights.values()], 1).reshape(-1, LENGTH).T
    np.testing.assert_allclose(multiply(harness, matrix, values), expected, atol=0.03)
    assert harness.device.context.uploads.uploaded_bytes == 2 * matrix.placement.chunk_bytes


def test_ram_can_be_reused_once_an_embedding_is_synchronized(harness):
    handles, weights = bind_random(harness, vram_chunk_count=1, rows=make_layout("f32", 4, 40, 2))
    matrix, y = handles["rows"], harness.make_output(2, 40)
    harness.ops.embed_rows(matrix, [3, 0], 1.0, [y.slice_rows(0, 1), y.slice_rows(1, 1)])
    harness.device.synchronize()
    harness.device.host_memory.view(int(matrix.chunk_addresses[1]), matrix.layout.end)[:] = 0
    harness.check(y, weights["rows"][[3, 0]], 0)


def bind_experts(harness, encodings, expert_count, hidden_size, neuron_count):
    """`encodings` has that of the up rows, and then any other of the gate rows."""
    part_rows = 2 * neuron_count // len(encodings)
    layouts = {
        name: make_layout(encoding, expert_count * part_rows, hidden_size, part_rows)
        for name, encoding in zip(("up", "gate"), encodings, strict=False)
    }
    handles, weights = bind_random(
        harness,
        **layouts,
        down=make_layout(encodings[-1], expert_count * hidden_size, neuron_count, hidden_size),
        up_bias=Matrix("f32", expert_count, 2 * neuron_count, 1),
        down_bias=Matrix("f32", expert_count, hidden_size, 1),
    )
    if gate := handles.pop("gate", None):
        handles["up"] = harness.ops.interleave_matrices(gate, handles["up"])
        weights["up"] = np.stack([weights["gate"], weights["up"]], 1)
    weights["up"] = weights["up"].reshape(expert_count, -1, hidden_size)
    weights["down"] = weights["down"].reshape(expert_count, hidden_size, -1)
    return handles, weights


def compute_experts(harness, handles, addresses, experts, values):
    """Return the output of each of `experts` [token, rank], which is NaN if it was skipped."""
    uses = np.argsort(experts.ravel() % (len(addresses) + 1), stable=True)
    rows, counts = np.argsort(uses), np.bincount(experts[experts >= 0], minlength=len(addresses))
    arrays = experts, np.zeros(len(uses)), rows, uses // experts.shape[1], np.cumsum([0, *counts])
    routes = Routes(experts.shape[1], *map(harness.upload_array, arrays), 0, 0, 0, 0)
    hidden_size, neuron_count = values.shape[1], handles["down"].layout.vector_length
    widths = hidden_size, 2 * neuron_count, neuron_count, neuron_count, hidden_size
    tensors = [harness.make_output(len(rows), width) for width in widths]
    job = FfnJob(handles, Activation("silu"), harness.upload(values), *tensors)
    run_experts(harness.device.context, job, routes, harness.upload_array(addresses))
    return harness.read(job.y)[rows].reshape(*experts.shape, -1)


@pytest.mark.parametrize("encodings", [["f32"], ["Q4_K"], ["q8", "Q4_K"]])
def test_experts_match_numpy_in_a_pass_of_any_size_and_skip_absent_ones(harness, encodings):
    harness.device.context.is_repeatable = True
    handles, weights = bind_experts(harness, encodings, 3, 256, 48)
    addresses = handles["down"].chunk_addresses * [1, 0, 1]
    experts, values = np.array([[2, 0]] * 8 + [[1, 2], [-1, 0]]), harness.make_values(10, 256)
    outputs = compute_experts(harness, handles, addresses, experts, values)

    gate_up = (
        np.einsum("trnh,th->trn", weights["up"][experts], values) + weights["up_bias"][experts]
    )
    hidden = silu(gate_up[..., ::2]) * gate_up[..., 1::2]
    expected = np.einsum("trhn,trn->trh", weights["down"][experts], hidden)
    expected[abs(experts) == 1] = np.nan
    np.testing.assert_allclose(outputs, expected + weights["down_bias"][experts], atol=0.15)
    for tokens in (slice(0, 1), slice(8, 9), slice(9, 10), slice(7, 10)):
        actual = compute_experts(harness, handles, addresses, experts[tokens], values[tokens])
        np.testing.assert_array_equal(actual, outputs[tokens])
