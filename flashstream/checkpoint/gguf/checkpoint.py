"""A GGUF model's tensors under their original names, with llama.cpp's changes undone."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from flashstream.architecture import Attention, Mixer
from flashstream.checkpoint.families import create_family
from flashstream.checkpoint.formats.base import Checkpoint
from flashstream.checkpoint.formats.derived_tensors import PermutedHeads
from flashstream.checkpoint.formats.files import list_split_files
from flashstream.checkpoint.formats.tensor_index import TensorIndex
from flashstream.checkpoint.formats.tensors import LazyTensor, MappedTensor
from flashstream.checkpoint.formats.weight_file import WeightFile
from flashstream.checkpoint.gguf.blocks import attach_scales
from flashstream.checkpoint.gguf.config import build_config
from flashstream.checkpoint.gguf.fused import split_fused_tensor
from flashstream.checkpoint.gguf.mappings import get_mapping
from flashstream.checkpoint.gguf.reader import read_header
from flashstream.checkpoint.gguf.rope import ROPE_TENSORS
from flashstream.checkpoint.gguf.tensor_names import get_original_name, split_block_index
from flashstream.checkpoint.gguf.tensor_types import FILE_TYPE_NAMES
from flashstream.checkpoint.gguf.tensor_views import FlattenedTensor
from flashstream.checkpoint.gguf.vocabulary import read_vocabulary
from flashstream.errors import CheckpointError

_VECTORS_AS_MATRICES = ("ssm_a", "ssm_d", "ssm_norm.weight")


class GgufCheckpoint(Checkpoint):
    def __init__(self, path: Path, open_file: Callable[[Path], WeightFile]) -> None:
        self.path, part_paths = path, list_split_files(path)
        headers = [read_header(open_file(part_path)) for part_path in part_paths]
        self._header = header = headers[0][0]
        if header.get("split.count", 0) not in (0, len(part_paths)):
            raise CheckpointError(
                f"{path} is one of {header['split.count']} parts; name them as in "
                "model-00001-of-00003.gguf, in one directory"
            )
        tensors: dict[str, LazyTensor] = {}
        for tensor in (tensor for _, file_tensors in headers for tensor in file_tensors):
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise CheckpointError(f"{tensor} is also in {first.path}; download both again")
        self.config = build_config(header, tensors, str(path))
        self.family = create_family(self.config, str(path))
        file_type = header.get("general.file_type")
        self.quant_scheme = FILE_TYPE_NAMES.get(file_type if type(file_type) is int else -1, "GGUF")
        self._mapping = get_mapping(header, str(path))
        bundled = {name for name in tensors if name.startswith(self._mapping.bundled_prefixes)}
        self.skipped = sorted({"mtp" if name.startswith("mtp.") else "vision" for name in bundled})
        tensors = {name: tensor for name, tensor in tensors.items() if name not in bundled}
        named_parts = (
            (get_original_name(part.name, self._mapping.tensor_names), self._restore_original(part))
            for tensor in attach_scales(tensors)
            for part in self._split_tensor(tensor)
        )
        self.tensors = TensorIndex(path, named_parts)
        self.tensors.has_per_tensor_types = any(tensor.is_quantized for tensor in tensors.values())
        self.family.complete_architecture(self.tensors)

    def _get_mixer(self, block: int | None) -> Mixer | None:
        layers = self.family.candidate_layers
        return layers[block].mixer if block is not None and block < len(layers) else None

    def _split_tensor(self, tensor: LazyTensor) -> list[LazyTensor]:
        """Return the weights that `tensor` holds: none, itself, or the parts that were fused."""
        block, name = split_block_index(tensor.name)
        if name in (*ROPE_TENSORS, *self._mapping.unused_tensors):
            return []
        if name in self._mapping.natively_fused:
            return [tensor]
        return split_fused_tensor(tensor, self.family.architecture, self._get_mixer(block))

    def _restore_original(self, tensor: LazyTensor) -> LazyTensor:
        """Return `tensor` with the values and order of the original checkpoint."""
        block, name = split_block_index(tensor.name)
        stem, offset = name.rpartition(".")[0], self.family.norm_offset
        is_permuted = self._mapping.permutes_qk and stem in ("attn_q", "attn_k")
        if is_permuted and isinstance(mixer := self._get_mixer(block), Attention):
            evens_then_odds = np.arange(mixer.head_dim).reshape(-1, 2).T.ravel()
            return PermutedHeads(tensor, evens_then_odds)
        if name in _VECTORS_AS_MATRICES:
            tensor = FlattenedTensor(tensor)
        if name == "ssm_a":
            return MappedTensor(tensor, lambda values: np.log(np.maximum(-values, 1e-38)))
        if offset and "norm" in stem and stem not in self._mapping.norms_without_offset:
            return MappedTensor(tensor, lambda values: values - offset)
        return tensor

    def check_unused_tensors(self) -> None:
        """Reject an unused tensor: llama.cpp uses them all, so it implies an unsupported step.

        The logits do not depend on the MTP blocks, so those may be unused.
        """
        model, prefix = self.family.architecture, self._header["general.architecture"]
        mtp_blocks = range(len(model.layers), self._header[f"{prefix}.block_count"])
        for tensor in self.tensors.list_unused():
            if (block := split_block_index(tensor.name)[0]) not in mtp_blocks:
                raise CheckpointError(f"{tensor} is for a step that is not supported")
            if (part := f"blk.{block}" if model.mtp_layer else "mtp") not in self.skipped:
                self.skipped.append(part)

    def read_text_setup(self) -> tuple[bytes | None, dict[str, Any]]:
        return read_vocabulary(self._header, str(self.path))
