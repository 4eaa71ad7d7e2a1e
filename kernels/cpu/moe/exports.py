"""The kernels of this package that are compiled and exported, each under its function's name."""

from flashstream.kernels.cpu.moe import (
    early_logits,
    prediction,
    prediction_updates,
    routing,
    selection,
    splitting,
)

MOE_KERNELS = (
    early_logits.compute_early_logits,
    prediction.estimate_probabilities,
    prediction.publish_fixed_experts,
    prediction.publish_probabilities,
    prediction_updates.update_estimators,
    routing.add_expert_biases,
    routing.combine_experts,
    routing.group_by_expert,
    routing.select_experts,
    selection.select_neurons,
    splitting.split_experts,
)
