"""Handle tensors that the model does not use: reject those that may affect it, and list
the rest.
"""

import re
from collections import defaultdict

from flashstream.checkpoint.formats.tensor_index import TensorIndex, strip_prefix
from flashstream.errors import CheckpointError

MAX_SUMMARY_ENTRIES = 8
# Buffers that are recomputed, and the scales of an FP8 KV cache, which is never used.
_IGNORED_TENSOR = re.compile(r"\.(rotary_emb\.\w+|(q|k|v|kv|prob)_scale)$")
_LAYER = re.compile(r"(?:layers|h)\.\d+(?=\.)")


def _get_enclosing_modules(name: str) -> set[str]:
    return {name[: dot.start()] for dot in re.finditer(r"\.", name)}


def reject_unused_module_tensors(tensors: TensorIndex) -> None:
    """Raise if a used module has an unused tensor, such as a bias, a scale or a LoRA factor."""
    stored = tensors.original
    used = {strip_prefix(stored[name].name) for name in stored.keys() & tensors.used_names}
    modules = {name.rpartition(".")[0] for name in used if name} | {"lm_head"}
    for tensor in tensors.list_unused():
        name = strip_prefix(tensor.name) or ""
        if name in used or _IGNORED_TENSOR.search(name):  # a used name recurs in a second model
            continue
        if owners := _get_enclosing_modules(name) & modules:
            raise CheckpointError(
                f"{tensor} belongs to {max(owners)}, but the model that config.json describes has "
                "no use for it; use the config.json that came with these weights, or export them "
                "again with any adapter merged and any quantisation undone"
            )


def summarize_names(tensor_names: list[str], layer_count: int) -> list[str]:
    """Summarise `tensor_names` in one entry per layer past `layer_count` or per name pattern."""
    groups = defaultdict[str, list[str]](list)
    for name in sorted(tensor_names):
        layer = _LAYER.search(name)
        if layer and int(layer[0].partition(".")[2][:9]) >= layer_count:
            groups[name[: layer.end()]].append(name)
        else:
            groups[re.sub(r"(?<=\.)\d+(?=\.)", "*", name)].append(name)
    entries = [
        f"{pattern:.100} ({len(names):,} tensors)" if names[1:] else f"{names[0]:.100}"
        for pattern, names in groups.items()
    ]
    if omitted_count := sum(map(len, list(groups.values())[MAX_SUMMARY_ENTRIES:])):
        entries[MAX_SUMMARY_ENTRIES:] = [f"and {omitted_count:,} more"]
    return entries
