"""Fit one ReLU-gated FFN to target outputs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_PROJECTIONS = ("gate", "up", "down")
BATCH_TOKENS = 512
LEARNING_RATE = 0.02  # relative to the median weight
INPUT_WHITENING = 0.35
PENALTY_WIDTH = 0.4  # of the smoothed step, in a gate's standard deviations
SPARSITY_RAMP_FRACTION = 0.2  # of the steps, until the target density applies
RELU_BLEND_FRACTION = 0.05  # of the steps, until ReLU has replaced SiLU
INTEGRAL_GAIN, PROPORTIONAL_GAIN = 0.05, 4  # on the log of the penalty coefficient


@dataclass
class FfnWeights:
    gate_up: Tensor  # [2 * neurons, hidden]
    bias: Tensor  # [2 * neurons]
    down: Tensor  # [hidden, neurons]
    down_bias: Tensor

    @classmethod
    def from_state_dict(cls, layer: dict[str, Tensor]) -> "FfnWeights":
        weights = [layer[f"mlp.{name}_proj.weight"] for name in _PROJECTIONS]
        biases = [
            layer.get(f"mlp.{name}_proj.bias", torch.zeros_like(weight[:, 0]))
            for name, weight in zip(_PROJECTIONS, weights, strict=True)
        ]
        return cls(torch.cat(weights[:2]), torch.cat(biases[:2]), weights[2], biases[2])

    def to_state_dict(self, has_bias: bool) -> dict[str, Tensor]:
        kinds = {"weight": (*self.gate_up.chunk(2), self.down)}
        kinds |= {"bias": (*self.bias.chunk(2), self.down_bias)} if has_bias else {}
        return {
            f"mlp.{name}_proj.{kind}": tensor.clone()
            for kind, tensors in kinds.items()
            for name, tensor in zip(_PROJECTIONS, tensors, strict=True)
        }

    def compute_activations(self, x: Tensor) -> Tensor:
        gate, up = torch.nn.functional.linear(x, self.gate_up, self.bias).chunk(2, -1)
        return gate.relu() * up

    def project_down(self, activations: Tensor) -> Tensor:
        return torch.nn.functional.linear(activations, self.down, self.down_bias)


def _compute_matrix_powers(matrix: Tensor, power: float, damping: float) -> tuple[Tensor, Tensor]:
    """Return a positive semi-definite `matrix` to `power`, and the inverse of that."""
    values, axes = torch.linalg.eigh(matrix.double())
    values = (values.clamp(min=0) + damping * values.mean() + 1e-30) ** power
    return ((axes * values) @ axes.T).float(), ((axes / values) @ axes.T).float()


@dataclass(frozen=True)
class TrainingSet:
    """An FFN's inputs and targets, and its loss.

    A token's error `e` costs `weight**2 * e @ sensitivity @ e / 2`, which estimates its KL.
    """

    inputs: Tensor  # [token, hidden]
    targets: Tensor  # [token, hidden]
    weights: Tensor  # [token]
    sensitivity: Tensor  # [hidden, hidden]


def fit_ffn(
    initial_ffn: FfnWeights, examples: TrainingSet, density: float, step_count: int, has_bias: bool
) -> FfnWeights:
    """Train a ReLU FFN from the SwiGLU `initial_ffn`, so that the fraction `density` of gates fire.

    Training runs in coordinates where the loss is a plain square and the inputs are less
    correlated, as Adam then needs far fewer steps. The inputs and targets are overwritten.
    """
    inputs, targets, weights = examples.inputs, examples.targets, examples.weights
    device, neuron_count, dtype = initial_ffn.down.device, initial_ffn.down.shape[1], inputs.dtype
    sample = inputs[:: max(len(inputs) // 16384, 1) | 1].to(device, torch.float32)
    mean = sample.mean(0) * has_bias
    sample = sample - mean
    second_moment = sample.T @ sample / len(sample)
    unwhiten, whiten = _compute_matrix_powers(second_moment, INPUT_WHITENING, 0.01)
    metric, unmetric = _compute_matrix_powers(examples.sensitivity, 0.5, 0.1)
    for rows, centre, transform in ((inputs, mean, whiten), (targets, 0, metric)):
        for slab in rows.split(8192):
            slab.copy_((slab.to(device, torch.float32) - centre) @ transform)
    gate_up, down = initial_ffn.gate_up @ unwhiten, metric @ initial_ffn.down
    bias, down_bias = initial_ffn.bias + initial_ffn.gate_up @ mean, metric @ initial_ffn.down_bias
    std = (sample @ initial_ffn.gate_up.T).std(0) + 1e-9
    # Each row gets outputs of unit size, so that one rate suits them all.
    gate_up, bias = gate_up / std[:, None], bias / std
    down = down * std[:neuron_count] * std[neuron_count:]
    slope = std[:neuron_count].to(dtype)

    tensors = [gate_up, down, bias, down_bias]
    sizes = [float(gate_up.abs().median()), float(down.abs().median())]
    sizes += [0.3 * has_bias, sizes[1] * has_bias]
    parameter_groups = [{"params": [tensor]} for tensor in tensors]
    optimizer = torch.optim.Adam(parameter_groups, betas=(0.9, 0.99), eps=1e-12, fused=True)
    for tensor in tensors:
        tensor.grad = torch.zeros_like(tensor)
    random = torch.Generator().manual_seed(0)
    level = initial = 0.0
    for step in range(step_count):
        progress = step / step_count
        rows = torch.randint(len(inputs), (BATCH_TOKENS,), generator=random)
        x, y, weight = (tensor[rows].to(device, dtype) for tensor in (inputs, targets, weights))
        gate_up_weights, down_weights = gate_up.to(dtype), down.to(dtype)
        gate, up = torch.addmm(bias.to(dtype), x, gate_up_weights.T).chunk(2, 1)
        gate_factor = gate.sign().clamp_(min=0)
        firing = float(gate_factor.sum(dtype=torch.float32)) / gate_factor.numel()
        if progress < RELU_BLEND_FRACTION:
            gate_factor = torch.sigmoid(gate * (slope / (1 - progress / RELU_BLEND_FRACTION) ** 2))
        active = gate * gate_factor
        hidden = active * up
        error = torch.addmm(down_bias.to(dtype), hidden, down_weights.T)
        error.sub_(y).mul_(weight[:, None])
        loss = float(error.float().square().sum()) / BATCH_TOKENS / 2
        error *= weight[:, None]
        hidden_gradient = error @ down_weights

        # The penalty is a smooth count of firing gates. A PI controller sets its coefficient.
        initial = initial or firing
        remaining_ramp = max(1 - progress / SPARSITY_RAMP_FRACTION, 0)
        target_density = density + max(initial - density, 0) * remaining_ramp**2
        excess = min(firing / target_density - 1, 0.5)
        level = max((level or loss) * math.exp(INTEGRAL_GAIN * excess), loss / 10)
        coefficient = level * math.exp(PROPORTIONAL_GAIN * excess)
        penalty_gradient = (gate * (1 / PENALTY_WIDTH)).square_().neg_().add_(1).clamp_(min=0)
        gate_up_gradient = torch.empty(BATCH_TOKENS, 2 * neuron_count, dtype=dtype, device=device)
        torch.mul(hidden_gradient, active, out=gate_up_gradient[:, neuron_count:])
        torch.add(
            hidden_gradient.mul_(up).mul_(gate_factor),
            penalty_gradient,
            alpha=coefficient / neuron_count / (PENALTY_WIDTH * 4 / 3),
            out=gate_up_gradient[:, :neuron_count],
        )
        weight_gradients = gate_up_gradient.T @ x, error.T @ hidden
        gradients = (*weight_gradients, gate_up_gradient.sum(0), error.sum(0))
        rate = LEARNING_RATE * min(step / 20 + 0.05, 1, 1.3 * (1 - progress) + 0.01)
        for group, gradient, size in zip(optimizer.param_groups, gradients, sizes, strict=True):
            group["params"][0].grad.copy_(gradient)
            group["lr"] = rate * size
        optimizer.step()

    # Gates keep their unit size. Half of a column's size moves to its up row, because quantised
    # columns share scales.
    gate_up, down = gate_up @ whiten, unmetric @ down
    row_scales = torch.ones_like(bias)
    column_norms = down.norm(dim=0)
    row_scales[neuron_count:] = (column_norms / column_norms.median()).clamp(min=1e-3).sqrt()
    gate_up, bias = gate_up * row_scales[:, None], (bias - gate_up @ mean) * row_scales
    return FfnWeights(gate_up, bias, down / row_scales[neuron_count:], unmetric @ down_bias)
