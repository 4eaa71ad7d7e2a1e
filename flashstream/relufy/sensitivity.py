"""Estimate how each layer's errors affect the next token, by one forward and one backward pass."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flashstream.relufy.layers import LayerwiseModel
from flashstream.utils.progress import ProgressCallback

FIRST_TOKEN_WEIGHT = 3  # every later token attends to it


def compute_token_weights(states: Tensor) -> Tensor:
    """Return [sequence, token]. A norm follows every layer, so errors are relative to the state."""
    weights = 1 / states.float().norm(dim=-1).clamp(min=1e-6)
    weights[:, 0] *= FIRST_TOKEN_WEIGHT
    return weights


def _compute_sparsity_cost(
    layer: torch.nn.Module, x: Tensor, weights: Tensor, sensitivity: Tensor, density: float
) -> float:
    """Return the loss from keeping only the fraction `density` of largest activations."""
    ffn = layer.get_submodule("mlp")
    gate, up, down = (ffn.get_submodule(f"{name}_proj") for name in ("gate", "up", "down"))
    hidden = torch.nn.functional.silu(gate(x)) * up(x) * weights[..., None]
    columns = down.get_parameter("weight")
    sizes = hidden.abs() * (columns * (sensitivity @ columns)).sum(0).sqrt()
    threshold = sizes.flatten()[:: sizes.numel() // 100_000 | 1].float().quantile(1 - density)
    errors = ((hidden * (sizes <= threshold)) @ columns.T).float()
    return float((errors @ sensitivity * errors).sum(-1).mean())


def measure_sensitivity(
    layers: LayerwiseModel,
    tokens: Tensor,
    density: float,
    work_directory: Path,
    progress: ProgressCallback,
) -> list[float]:
    """Save each layer's Fisher matrix in `work_directory`, and return its sparsity cost."""
    hidden, random = layers.config.hidden_size, torch.Generator(layers.device).manual_seed(0)
    shape = (layers.layer_count + 1, *tokens.shape, hidden)
    states = torch.from_numpy(np.memmap(work_directory / "sweep", np.float32, "w+", shape=shape))
    states[0] = layers.embed(layers.load_outer_weights(), tokens)
    for index in range(layers.layer_count):
        progress("Measuring sensitivity", index, 3 * layers.layer_count)
        with layers.load_layer(index) as layer, layers.autocast():
            inputs, outputs = states[index].split(4), states[index + 1].split(4)
            for before, after in zip(inputs, outputs, strict=True):
                after.copy_(layers.run_layer(layer, before.to(layers.device)))

    gradients = torch.empty(shape[1:], device=layers.device)
    outer_weights = layers.load_outer_weights()
    for row, state in enumerate(states[-1]):
        state = state.to(layers.device, copy=True).requires_grad_()
        logits = layers.compute_logits(outer_weights, state)
        sampled = torch.multinomial(logits.detach().softmax(-1), 1, generator=random)[:, 0]
        torch.nn.functional.cross_entropy(logits, sampled, reduction="sum").backward()
        gradients[row] = state.grad
    del outer_weights

    costs = []
    for index in reversed(range(layers.layer_count)):
        step_count = 3 * layers.layer_count
        progress("Measuring sensitivity", step_count - 2 * index - 2, step_count)
        weights = compute_token_weights(states[index + 1].to(layers.device))
        scaled = (gradients / weights[..., None])[:, 1:].flatten(0, 1)
        sensitivity = scaled.T @ scaled / len(scaled)
        np.save(work_directory / f"sensitivity-{index}.npy", sensitivity.cpu().numpy())
        with layers.load_layer(index) as layer:
            x = layers.run_attention(layer, states[index, :4].to(layers.device))[1]
            costs.append(_compute_sparsity_cost(layer, x, weights[:4], sensitivity, density))
            for before, gradient in zip(states[index].split(4), gradients.split(4), strict=True):
                before = before.to(layers.device, copy=True).requires_grad_()
                with layers.autocast():
                    after = layers.run_layer(layer, before)
                gradient.copy_(torch.autograd.grad(after, before, gradient)[0])
    del states
    (work_directory / "sweep").unlink()
    return costs[::-1]
