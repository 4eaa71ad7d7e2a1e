import numpy as np
import pytest
from ops_harness import sigmoid, silu

from flashstream.kernels.ops import FfnJob, NeuronRange, SelectionJob
from flashstream.store.layouts import Matrix
from flashstream.utils.activations import Activation

ROWS, WIDTH = 3, 40  # not a whole number of vectors


def relu(x):
    return np.maximum(x, 0)


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def clamped_glu(gate, up):
    return np.minimum(gate, 7) * sigmoid(1.702 * np.minimum(gate, 7)) * (up.clip(-7, 7) + 1)


GATED_ACTIVATIONS = {
    Activation("silu"): lambda gate, up: silu(gate) * up,
    Activation("gelu_tanh"): lambda gate, up: gelu_tanh(gate) * up,
    Activation("relu"): lambda gate, up: relu(gate) * up,
    Activation("relu2"): lambda gate, up: relu(gate) ** 2 * up,
    Activation("clamped_glu"): clamped_glu,
    Activation("fatrelu", 0.5): lambda gate, up: gate * (gate >= 0.5) * up,
    Activation("limited_silu", 3.0): lambda gate, up: silu(np.minimum(gate, 3)) * up.clip(-3, 3),
    Activation("drelu"): lambda gate, up: relu(gate) * relu(up),
}


def test_pointwise_operators_match_numpy(harness):
    ops, (a, b), vector = (
        harness.ops,
        harness.make_values(2, ROWS, WIDTH),
        harness.make_values(WIDTH),
    )
    x, y = harness.upload(a), harness.upload(b)
    ops.add(y, x, 0.5)
    harness.check(y, expected := b + 0.5 * a)
    ops.add_bias(y, harness.bind(vector))
    harness.check(y, expected := expected + vector)
    ops.scale(y, harness.bind(vector))
    harness.check(y, expected := expected * vector)
    ops.scale(y, harness.bind(vector[:1]))
    harness.check(y, expected * vector[0])
    ops.copy(y, x)
    harness.check(y, a, 0)
    ops.clear(y)
    harness.check(y, np.zeros_like(a), 0)


@pytest.mark.parametrize("gate_width", [1, WIDTH])
def test_gate_matches_numpy(harness, gate_width):
    values, gates = harness.make_values(ROWS, WIDTH), harness.make_values(ROWS, gate_width)
    for kind, factors in {"plain": gates, "sigmoid": sigmoid(gates), "silu": silu(gates)}.items():
        harness.ops.gate(y := harness.upload(values), harness.upload(gates), kind)
        harness.check(y, values * factors)


@pytest.mark.parametrize("centred", [False, True])
def test_norm_normalizes_each_head(harness, centred):
    values, weight = harness.make_values(ROWS, 2, WIDTH) + 1, harness.make_values(WIDTH)
    x = harness.upload(values.reshape(ROWS, -1))
    harness.ops.norm(x, harness.bind(weight), 0.1, centred, x)
    values -= centred * values.mean(-1, keepdims=True)
    expected = values / np.sqrt((values**2).mean(-1, keepdims=True) + 0.1) * weight
    harness.check(x, expected.reshape(ROWS, -1))


def test_norm_with_a_size_has_a_weight_for_each_group(harness):
    harness = harness
    values, weight = harness.make_values(ROWS, 2, 32), harness.make_values(2, 32)
    x = harness.upload(values.reshape(ROWS, -1))
    harness.ops.norm(x, harness.bind(weight.ravel()), 0.1, False, x, 32)
    expected = values / np.sqrt((values**2).mean(-1, keepdims=True) + 0.1) * weight
    harness.check(x, expected.reshape(ROWS, -1))


@pytest.mark.parametrize("width", [3, 2880, 9000])
def test_norm_takes_any_width_and_gives_nan_if_the_squares_overflow(harness, width):
    values, weight = harness.make_values(3, width), harness.make_values(width)
    x = harness.upload(values * [[1], [1e16], [1e20]])
    harness.ops.norm(x, harness.bind(weight), 0.0, False, y := harness.make_output(3, width))
    expected = values / np.sqrt((values**2).mean(-1, keepdims=True)) * weight
    harness.check(y, expected * [[1], [1], [np.nan]])


def test_unaligned_column_slices_keep_their_neighbours(harness):
    (a, b), weight = harness.make_values(2, ROWS, WIDTH), harness.make_values(7)
    y, x = harness.upload(a), harness.upload(b).slice_columns(2, 7)
    harness.ops.copy(y.slice_columns(1, 7), x)
    harness.ops.gate(y.slice_columns(9, 7), x, "plain")
    harness.ops.norm(x, harness.bind(weight), 0.0, False, y.slice_columns(19, 7))
    a[:, 1:8], a[:, 9:16] = (b := b[:, 2:9]), a[:, 9:16] * b
    a[:, 19:26] = b / np.sqrt((b**2).mean(-1, keepdims=True)) * weight
    harness.check(y, a)


def test_activations_match_numpy(harness):
    values, y = 5 * harness.make_values(1, 2 * WIDTH), harness.make_output(1, WIDTH)
    for activation, function in GATED_ACTIVATIONS.items():
        harness.ops.activate(activation, harness.upload(values), y)
        harness.check(y, function(values[:, ::2], values[:, 1::2]))
    harness.ops.activate(Activation("relu2"), harness.upload(values[:, :WIDTH]), y)
    harness.check(y, relu(values[:, :WIDTH]) ** 2)


def test_embed_scales_one_row(harness):
    weights, y = harness.make_values(64, WIDTH), harness.make_output(1, WIDTH)
    matrix = harness.bind_table(rows=(Matrix("f32", 64, WIDTH, 32), weights))["rows"]
    harness.ops.embed(matrix, 37, 2.0, y)
    harness.check(y, 2 * weights[37:38])


@pytest.mark.parametrize(("encoding", "tolerance"), [("f32", 1e-4), ("q8", 0.04)])
def test_matmul_computes_only_its_range_of_rows(harness, encoding, tolerance):
    weights, values = harness.make_values(96, WIDTH) / 8, harness.make_values(ROWS, WIDTH)
    matrix = harness.bind_table(rows=(Matrix(encoding, 96, WIDTH, 32), weights))["rows"]
    packed = harness.ops.pack_input(
        harness.upload(values), matrix, harness.make_output(ROWS, WIDTH)
    )
    harness.ops.matmul(matrix, packed, y := harness.upload(np.zeros((ROWS, 96))), 32, 96)
    harness.check(y, values @ weights.T * (np.arange(96) >= 32), tolerance)


def test_interleaved_matrices_alternate_their_rows(harness):
    harness = harness
    weights, values = harness.make_values(64, 64) / 8, harness.make_values(ROWS, 64)
    gate, up = (harness.bind(weights[start::2], "q8") for start in (0, 1))
    matrix = harness.ops.interleave_matrices(gate, up)
    packed = harness.ops.pack_input(harness.upload(values), matrix, harness.make_output(ROWS, 64))
    harness.ops.matmul(matrix, packed, y := harness.make_output(ROWS, 64), 0, 64)
    harness.check(y, values @ weights.T, 0.04)


def test_ffn_sums_its_ranges_of_neurons(harness):
    up, down = harness.make_values(128, WIDTH) / 8, harness.make_values(WIDTH, 64) / 8
    values, bias = harness.make_values(ROWS, WIDTH), harness.make_values(128)
    matrices = harness.bind_table(
        up=(Matrix("f32", 128, WIDTH, 2), up), down=(Matrix("f32", 64, WIDTH, 1, True), down)
    )
    tensors = [harness.make_output(ROWS, width) for width in (WIDTH, 128, 64, 64, WIDTH)]
    matrices["up_bias"] = harness.bind(bias)
    job = FfnJob(matrices, Activation("silu"), harness.upload(values), *tensors)
    harness.ops.begin_neurons(job)
    for start in (0, 32):
        harness.ops.run_neurons(job, NeuronRange(start, start + 32, None, job.x))
    harness.ops.end_neurons(job)
    gate_up = values @ up.T + bias
    harness.check(job.y, (silu(gate_up[:, ::2]) * gate_up[:, 1::2]) @ down.T)


def test_select_neurons_widens_the_margin_when_the_audit_fails(harness):
    scores, (cutoffs, margins) = harness.make_values(2, WIDTH), harness.make_values(2, WIDTH)
    gates = scores[:, :16] + np.array([[0.1], [0.5]])  # error ratios of 0.16 and 4
    parameters = np.concatenate([cutoffs, abs(margins), np.zeros(16), np.ones(16)], dtype="f4")
    tensors, mask = map(harness.upload, (scores, gates)), np.zeros((2, WIDTH), np.bool_)
    harness.ops.select_neurons(SelectionJob(*tensors, parameters.ctypes.data, mask))
    np.testing.assert_array_equal(mask, scores > [cutoffs, cutoffs - 3 * abs(margins)])


def test_graph_replays_up_to_each_break_whose_flag_is_set(harness):
    harness, device, flag = harness, harness.device, np.zeros(1, np.int64)
    x, y = harness.upload(np.ones((1, WIDTH))), harness.upload(np.zeros((1, WIDTH)))
    (graph := device.create_graph()).resume_capture()
    harness.ops.add(y, x, 1.0)
    graph.add_break(flag, graph.launch_count)
    harness.ops.add(y, x, 10.0)
    graph.pause_capture()
    graph.add_break()
    assert harness.read(y)[0, 0] == 11
    assert (device.replay_graph(graph, 0), harness.read(y)[0, 0]) == (1, 22)
    flag[0] = 1
    assert (device.replay_graph(graph, 0), harness.read(y)[0, 0]) == (0, 23)
    assert (device.replay_graph(graph, 1), harness.read(y)[0, 0]) == (1, 33)
