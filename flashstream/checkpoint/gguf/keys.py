"""Reject a GGUF file with a key that was never read and may change the model's output."""

import re
from typing import Any

from flashstream.errors import CheckpointError

_MAX_NAMED_KEYS = 8
# Provenance, the container's layout, the tokenizer, and a bundled vision encoder.
_METADATA = re.compile(r"(GGUF|general|tokenizer|split|quantize|imatrix|training|clip)\.")
# Weights that were rotated, so that activations must be too.
_ROTATION = re.compile(r"hadamard|rotation", re.IGNORECASE)
# Under the architecture's prefix.
_HARMLESS = re.compile(
    "|".join(
        [
            # Implied by the tensors' names and shapes, which are checked.
            r"vocab_size|tensor_data_layout|embedding_length_per_layer_input",
            r"attention\.(value_length|head_dim|recurrent_layers)",
            # Without effect unless another key, which is checked, enables them.
            r"expert_group_used_count|attention\.temperature_length|rope\.scale_linear",
            r"attention\.layer_norm_epsilon|rope\.scaling\.finetuned",
            # For images and audio. In text, every section of M-RoPE has the same position.
            r"(vision|audio|mm)\..*|(ple\.)?(image|video|vision_start|vision_end)_token_(id|index)",
            r"n_deepstack_layers|deepstack_mapping|spatial_merge_size",
            r"mrope_sections|rope\.(dimension_sections|mrope_section|mrope_interleaved)",
            r"rope\.section_order",
            # llama.cpp ignores it too, in the architectures that do not read it.
            r"attention\.sliding_window",
            # For embeddings, not logits.
            r"pooling_type",
        ]
    )
)


class TrackedKeys(dict[str, Any]):
    """Records the keys whose values are read."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.read_names = set[str]()

    def __getitem__(self, name: str) -> Any:
        self.read_names.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read_names.add(name)
        return super().get(name, default)


def _is_harmless(full_name: str, value: Any, prefix: str) -> bool:
    if _METADATA.match(full_name):
        return True
    if full_name.startswith(prefix):
        is_disabled = type(value) in (int, float) and value == 0
        return is_disabled or bool(_HARMLESS.fullmatch(full_name.removeprefix(prefix)))
    # In a namespace of their own, publishers write provenance as text. A parameter is a number.
    elements = value if isinstance(value, list) else [value]
    return all(isinstance(element, str) for element in elements) and not _ROTATION.search(full_name)


def check_unknown_keys(keys: dict[str, Any], read_names: set[str], origin: str) -> None:
    """Reject the unread `keys`. They have the architecture's prefix, and `read_names` do not."""
    prefix = f"{keys['general.architecture']}."
    unknown_names = [
        f"{name!r:.100}"
        for name, value in keys.items()
        if name.removeprefix(prefix) not in read_names and not _is_harmless(name, value, prefix)
    ]
    if unknown_names:
        omitted_count = len(unknown_names) - _MAX_NAMED_KEYS
        raise CheckpointError(
            f"{origin} has keys that are not supported and may change the model's output: "
            + ", ".join(unknown_names[:_MAX_NAMED_KEYS])
            + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
        )
