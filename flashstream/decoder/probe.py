"""Hooks with which calibration and self-tests observe a pass, and simulate skipping weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from flashstream.planning.expert_skipping import RouterBias
from flashstream.planning.neuron_selection import PredictorSpec


@dataclass(frozen=True)
class Probe:
    """Each callback takes the layer index first. Its arrays are valid only during the call."""

    # By layer. The dense FFN is computed in full, and then masked to the predicted neurons.
    predictors: Mapping[int, PredictorSpec] = field(default_factory=dict)
    # By layer: maps router logits to a bias, which replaces that of the real cache.
    router_biases: Mapping[int, Callable[[np.ndarray], RouterBias]] = field(default_factory=dict)

    # A dense FFN's input, and any predicted mask [token, neuron], which the callback may modify.
    on_input: Callable[[int, np.ndarray, np.ndarray | None], None] | None = None
    # A start index, and the unmasked activations [token, neuron] from that neuron on.
    on_neurons: Callable[[int, int, np.ndarray], None] | None = None
    # Each [token, rank]: the expert, its weight, and its output's norm over the hidden state's.
    on_experts: Callable[[int, np.ndarray, np.ndarray, np.ndarray], None] | None = None


NO_PROBE = Probe()
