"""Thresholding a ReLU predictor's scores, with the margin that its audit requires."""

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import FLOATS, I8, Value, as_float_pointer
from flashstream.store.layouts import LANES


@v.vectorised
def _compare_scores(
    scores: Value, cutoffs: Value, margins: Value, widening: Value, mask: Value, count: Value
) -> None:
    for index in v.loop(count, LANES):
        score, cutoff, margin = (v.load(FLOATS, p + index * 4) for p in (scores, cutoffs, margins))
        v.store(mask + index, (cutoff - margin * widening < score).cast("zext", I8))


def select_neurons(
    task: int,
    scratch: int,
    scores: int,
    scores_stride: int,
    gates: int,
    gates_stride: int,
    parameters: int,
    neuron_count: int,
    audited_count: int,
    mask: int,
) -> None:
    """Fill the row of `mask` for token `task`. `SelectionJob` specifies the arguments."""
    scores, mask = scores + task * scores_stride, mask + task * neuron_count
    cutoffs, margins = parameters, parameters + 4 * neuron_count
    mean_errors = as_float_pointer(parameters + 8 * neuron_count)
    error_weights = as_float_pointer(parameters + 8 * neuron_count + 4 * audited_count)
    error_ratio, true_gates = 0.0, as_float_pointer(gates + task * gates_stride)
    for index in range(audited_count):
        error = true_gates[index] - as_float_pointer(scores)[index]
        weighted_error = (error - mean_errors[index]) * error_weights[index]
        error_ratio += weighted_error * weighted_error
    widening, vector_end = max(error_ratio - 1, 0.0), neuron_count // LANES * LANES
    _compare_scores(scores, cutoffs, margins, widening, mask, vector_end)
    for index in range(vector_end, neuron_count):
        cutoff = as_float_pointer(cutoffs)[index] - as_float_pointer(margins)[index] * widening
        v.as_byte_pointer(mask)[index] = cutoff < as_float_pointer(scores)[index]
