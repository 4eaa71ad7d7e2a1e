"""A checkpoint's tensors by normalised name, whatever prefix and aliases they were saved with."""

import re
from collections.abc import Iterable
from pathlib import Path

from flashstream.checkpoint.formats.tensors import LazyTensor, TensorView
from flashstream.errors import CheckpointError

_ROOT = re.compile(
    r"(?:^|\.)((?:(?:layers|h)\.\d+|embed_tokens|embed_positions|wte|wpe|lm_head|norm|ln_f"
    r"|final_layer_norm|project_in|project_out|embed_tokens_per_layer|per_layer_model_projection"
    r"|per_layer_projection_norm|hyper_connection_mixer|hc_head)\..*)"
)
_SUBMODEL = re.compile(
    r"(?:^|\.)((?:embed_)?(?:vision|audio)\w*|visual|multi_modal\w*|mm_projector|mtp)\."
)
# Of two tensors that differ only in their prefix, the one with such a prefix is the model's.
_STANDARD_PREFIX = re.compile(r"((model|language_model|transformer|decoder|backbone)\.)*")
EMBEDDINGS, HEAD = ("embed_tokens.weight", "wte.weight"), "lm_head.weight"
_NAME_ALIASES = {
    ".block_sparse_moe.": ".mlp.",
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
    ".input_linear.weight": ".experts.gate_up_proj",
    ".output_linear.weight": ".experts.down_proj",
    ".router.layer.": ".gate.",
    ".router.": ".gate.",
}


def get_submodel(name: str) -> str | None:
    """Return the submodel that the tensor `name` belongs to, or None for the text model."""
    match = _SUBMODEL.search(name)
    return match and match[1]


def strip_prefix(name: str) -> str | None:
    """Return `name` from its top-level module on, or None if no family has that module."""
    match = None if get_submodel(name) else _ROOT.search(name)
    return match and match[1]


def normalize_name(name: str) -> str | None:
    normalized = strip_prefix(name)
    for alias, canonical in _NAME_ALIASES.items():
        normalized = normalized and normalized.replace(alias, canonical)
    return normalized


def _rank_name(name: str) -> tuple[bool, int]:
    prefix = name.removesuffix(strip_prefix(name) or "")
    return not _STANDARD_PREFIX.fullmatch(prefix), len(name)


class TensorIndex:
    has_per_tensor_types = False  # whether the file's quantiser left some tensors as floats

    def __init__(self, path: Path, named_tensors: Iterable[tuple[str, LazyTensor]]) -> None:
        self.path, self.original, self.used_names = path, dict[str, LazyTensor](), set[str]()
        self._unrecognised: list[LazyTensor] = []
        for name, tensor in sorted(named_tensors, key=lambda pair: _rank_name(pair[0])):
            key = normalize_name(name)
            if key and (other := self.original.get(key)) and other.path != tensor.path:
                raise CheckpointError(
                    f"{tensor} is also in {other.path}; move the file that is not the model's"
                )
            if key and key not in self.original:
                self.original[key] = tensor
            else:
                self._unrecognised.append(tensor)
        self.by_name = dict(self.original)  # with any adapter merged

    def list_unused(self) -> list[LazyTensor]:
        """Return the stored tensors that were never requested."""
        unused = [tensor for name, tensor in self.original.items() if name not in self.used_names]
        return unused + self._unrecognised

    def __contains__(self, name: str) -> bool:
        return name in self.by_name

    def get(self, name: str, *shape: int) -> TensorView:
        """Return the tensor `name`, which must have `shape`. `|` separates alternative names."""
        actual_name = next((alias for alias in name.split("|") if alias in self), None)
        if actual_name is None:
            raise CheckpointError(
                f"{self.path} lacks the tensor {name.split('|')[0]}; check that the weights are "
                "complete, and belong with the config"
            )
        tensor = self.by_name[actual_name]
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise CheckpointError(
                f"{tensor} has the shape {list(tensor.shape)}, but the config implies "
                f"{list(shape)}; use the config.json that came with these weights"
            )
        self.used_names.add(actual_name)
        return tensor.as_view()

    def ignore(self, *names: str) -> None:
        """Mark the optional tensors `names` as used, since they do not affect the model."""
        self.used_names.update(names)

    def get_row_count(self, name: str, default: int) -> int:
        return self.by_name[name].shape[0] if name in self else default

    def read_integers(self, name: str, count: int) -> tuple[int, ...]:
        return tuple(self.get(name, count).tensor.read_integers(range(1)).ravel().tolist())

    def unstack(self, name: str, count: int, rows: int, columns: int) -> list[TensorView]:
        """Split the tensor `name` into `count` per-expert matrices of `rows` by `columns`."""
        return self.get(f"{name}|{name}.weight", count, rows, columns).split_rows(rows)
