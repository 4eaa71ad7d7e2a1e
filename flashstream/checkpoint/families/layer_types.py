"""Read each layer's mixer type from `layer_types`, or else from its family's pattern."""

from collections.abc import Sequence
from dataclasses import replace

from flashstream.architecture import Attention
from flashstream.architecture.serialization import FULL_ATTENTION, SLIDING_ATTENTION
from flashstream.checkpoint.families.base import MAX_LAYERS
from flashstream.checkpoint.settings import Settings


def read_layer_count(config: Settings) -> int:
    return config.get_int("num_hidden_layers", 32, maximum=MAX_LAYERS)


def read_layer_mask(config: Settings, kind: str, start: int = 0, period: int = 0) -> list[bool]:
    """Return whether each layer has the type `kind`. The others must have full attention.

    Without `layer_types`, the layers from `start` on have it, except the last of each `period`.
    """
    layers = range(read_layer_count(config))
    if "layer_types" not in config:
        return [n >= start and (not period or (n + 1) % period > 0) for n in layers]
    types = config.get_per_layer("layer_types", [kind] * len(layers), (FULL_ATTENTION, kind))
    return [layer_type == kind for layer_type in types]


def apply_windows(config: Settings, attention: Attention, mask: Sequence[bool]) -> list[Attention]:
    """Return `attention` for each layer, with the config's sliding window where `mask` is true."""
    window = config.get_int("sliding_window") if any(mask) and "sliding_window" in config else 0
    return [replace(attention, window=window) if is_sliding else attention for is_sliding in mask]


def read_sliding_layers(config: Settings, attention: Attention) -> list[Attention]:
    """Give every layer the window, for a family whose attention mask ignores `layer_types`."""
    mask = read_layer_mask(config, SLIDING_ATTENTION)
    config.reject_if(not all(mask) and config.get("sliding_window"), "layer_types")
    return apply_windows(config, attention, mask)


def read_full_layers(config: Settings, attention: Attention) -> list[Attention]:
    config.require_value("layer_types", [FULL_ATTENTION] * read_layer_count(config))
    return [attention] * read_layer_count(config)
