"""Fits one layer's predictor, in closed form, to the layer's observed inputs and activations."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from flashstream.architecture import DenseFfn
from flashstream.calibration.stage import PredictorStage, split_rows
from flashstream.store.layouts import GROUP, Matrix, round_up

RECALLS = (0.9995, 0.998, 0.995)
MIN_MARGINS = (3, 2.5, 2)  # in standard errors, which are larger on text unlike the sample
DENSITIES = (0.9, 0.85, 0.8, 0.75, 0.7, 0.65, 0.6, 0.55, 0.5, 0.45, 0.4)
ALWAYS_SELECTED_FRACTION = 0.25  # of neurons ranked by magnitude: the hottest get no score
PREDICTOR_BYTE_COST = 0.5  # of one resident byte of a predictor, in bytes of selected neurons


@dataclass
class LayerObservations:
    """A layer's FFN. `mean` and `covariance` exclude `sample`, so errors on it are unbiased."""

    ffn: DenseFfn
    up: np.ndarray  # [neuron, gate and up, input]; for ReLU, only the gate
    bias: np.ndarray  # [neuron, gate and up]
    down_norms: np.ndarray  # [neuron]
    chunk_bytes: int
    mean: np.ndarray  # [input]
    covariance: np.ndarray  # [input, input]
    sample: np.ndarray  # [token, input]
    magnitudes: np.ndarray  # float16 [token, neuron]: |activation|
    state_norms: np.ndarray  # [token]: of the hidden state after the layer


@dataclass
class PredictorFit:
    """A predictor. `NeuronStatistics` describes the fields that it shares."""

    stages: list[PredictorStage]
    bias: np.ndarray | None
    scored_neurons: np.ndarray
    base: np.ndarray
    slope: np.ndarray
    thresholds: np.ndarray
    losses: np.ndarray
    activation_thresholds: np.ndarray
    margins: np.ndarray  # [token, neuron] on the sample: selected where above a threshold


def _fit_low_rank(data: LayerObservations, weight: np.ndarray, rank: int) -> list[np.ndarray]:
    """Return two factors, from reduced-rank regression of the gates by subspace iteration."""
    gate, weight = data.up[:, 0], weight[:, None]
    shrunk = data.covariance + 0.02 * np.diag(np.diag(data.covariance) + 1e-12)
    basis = np.random.default_rng(0).standard_normal((len(gate), rank + GROUP), np.float32)
    for _ in range(2):
        basis = np.linalg.qr(weight * (gate @ (shrunk @ (gate.T @ (weight * basis)))))[0]
    down = (weight * basis).T @ gate
    variances, axes = np.linalg.eigh(down @ shrunk @ down.T)
    # Each factor takes the square root of a component's scale, which suits 8-bit groups in both.
    axes, scales = axes[:, ::-1], np.maximum(variances[::-1], 1e-12) ** 0.25
    return [(axes / scales).T @ down, basis @ (axes * scales) / weight]


def _generate_candidates(
    data: LayerObservations, weight: np.ndarray, get_min_cost: Callable[[], float]
) -> Iterator[list[PredictorStage]]:
    """Yield predictors in ascending size, while their bytes alone are below `get_min_cost()`."""
    neuron_count, _, input_size = data.up.shape
    ranks = sorted({round_up(max(input_size // divisor, 1), GROUP) for divisor in (32, 16, 8, 4)})
    reduce = expand = np.empty((0, 0))
    for rank in ranks:
        nbytes = rank * (input_size + neuron_count)
        if nbytes > get_min_cost() or rank > min(input_size, neuron_count):
            break
        if rank > len(reduce):
            reduce, expand = _fit_low_rank(data, weight, min(2 * rank, ranks[-1]))
        yield [PredictorStage.encode(m, "q8") for m in (reduce[:rank], expand[:, :rank])]
    for encoding in ("q2", "q4"):
        if Matrix(encoding, neuron_count, input_size, neuron_count).end < get_min_cost():
            yield [PredictorStage.encode_with_gptq(data.up[:, 0], encoding, data.covariance)]


def fit_sign_predictor(data: LayerObservations, fit_count: int) -> PredictorFit:
    """Fit a ReLU predictor, which selects a gate whose estimate is within a margin of firing.

    Thresholds come from the first `fit_count` tokens of the sample.
    """
    gates = data.sample[:fit_count] @ data.up[:, 0].T
    is_firing = data.magnitudes[:fit_count] > 0
    rate = is_firing.mean(0, dtype=np.float32)
    # Accuracy matters most for neurons whose gate is often near zero.
    weight = np.sqrt(rate * (1 - rate) + 0.01) / (gates.std(0) + 1e-6)
    min_cost, best = np.inf, None
    for stages in _generate_candidates(data, weight, lambda: min_cost):  # noqa: B023
        margins = data.sample
        for stage in stages:
            margins = stage(margins)
        errors = gates - margins[:fit_count]
        base, slope = -data.bias[:, 0] - errors.mean(0), errors.std(0) + 1e-6
        del errors
        margins -= base
        margins /= slope
        firing = margins[:fit_count][is_firing]
        thresholds = np.quantile(firing if len(firing) else [0.0], 1 - np.array(RECALLS))
        thresholds = np.minimum(thresholds, -np.array(MIN_MARGINS))
        false_positives = (margins[:fit_count] > thresholds[1]).sum() / fit_count - rate.sum()
        nbytes = sum(stage.vectors.size for stage in stages)
        cost = nbytes + max(false_positives, 0) * data.chunk_bytes / PREDICTOR_BYTE_COST
        if cost < min_cost:
            min_cost, margins = cost, margins.clip(-99, 99).astype(np.float16)
            neurons, losses = np.arange(len(rate)), np.zeros(len(RECALLS))
            statistics = neurons, base, slope, thresholds, losses, -data.bias[:, 0]
            best = PredictorFit(stages, None, *statistics, margins)
        del margins
    assert best is not None
    return best


def _apply_activation(name: str, x: np.ndarray) -> np.ndarray:
    inner = x if name == "silu" else np.sqrt(np.float32(8 / np.pi)) * (x + 0.044715 * x * x * x)
    return x / (1 + np.exp(np.minimum(-inner, 80)))


def fit_magnitude_predictor(data: LayerObservations, fit_count: int) -> PredictorFit:
    """Fit a predictor for a smooth activation: a 2-bit copy that estimates each neuron's output.

    Thresholds come from the first `fit_count` tokens of the sample.
    """
    neuron_count, rows_per_neuron, input_size = data.up.shape
    norms = data.down_norms + 1e-12
    outputs = data.magnitudes[:fit_count] * norms
    median = max(float(np.median(outputs[::4])), 1e-12)
    by_frequency = np.argsort(-(outputs > median).mean(0))
    scored = np.sort(by_frequency[int(ALWAYS_SELECTED_FRACTION * neuron_count) :])
    weights = data.up[scored].reshape(-1, input_size)
    stage = PredictorStage.encode_with_gptq(weights, "q2", data.covariance)
    del weights
    # The copy's error on the mean input is the same for every token, so the bias cancels it.
    bias = (data.up @ data.mean + data.bias)[scored].ravel() - stage(data.mean[None])[0]
    margins = np.full((len(data.sample), neuron_count), np.inf, np.float16)
    for rows in split_rows(len(margins)):
        gate_up = (stage(data.sample[rows]) + bias).reshape(-1, len(scored), rows_per_neuron)
        estimate = _apply_activation(data.ffn.activation, gate_up[:, :, 0])
        estimate *= gate_up[:, :, 1] if rows_per_neuron == 2 else 1
        margins[rows, scored] = np.minimum(np.abs(estimate) * (norms[scored] / median), 6e4)
    sorted_margins = np.sort(margins[:fit_count:4].astype(np.float32), None)
    thresholds = sorted_margins[((1 - np.array(DENSITIES)) * len(sorted_margins)).astype(int)]
    outputs /= data.state_norms[:fit_count, None] + 1e-12
    np.square(outputs, out=outputs)
    scores = margins[:fit_count].astype(np.float32)
    losses = np.array([np.vdot(outputs, scores <= limit) / fit_count for limit in thresholds])
    slope = median / norms
    statistics = scored, np.zeros(len(scored)), slope[scored], thresholds, losses, slope
    return PredictorFit([stage], bias, *statistics, margins)
