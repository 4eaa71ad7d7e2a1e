"""The adapter interface: an architecture, and the checkpoint tensors of each layer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from flashstream.architecture import Architecture, Layer
from flashstream.checkpoint.families import mtp
from flashstream.checkpoint.formats.tensor_index import TensorIndex
from flashstream.checkpoint.formats.tensors import TensorView
from flashstream.checkpoint.settings import Settings
from flashstream.errors import CheckpointError
from flashstream.store.roles import TableRole

MAX_LAYERS, MAX_EXPERTS, MAX_HEAD_DIM = 1024, 4096, 1024
MAX_STREAMS, MAX_KERNEL_SIZE, MAX_INDEX_TOP_K = 16, 64, 16384
Vectors = dict[str, Sequence[TensorView]]  # by the decoder's names, in stored order


@dataclass
class MatrixSources:
    rows: Sequence[TensorView]
    block_rows: int = 0  # rows per block, if the matrix is block-diagonal


Matrices = dict[TableRole, MatrixSources]


@dataclass
class MixerSources:
    qkv: Sequence[TensorView]  # the rows of the input projection, in order
    out: TensorView
    matrices: Matrices = field(default_factory=dict)  # the projections between qkv and out


@dataclass
class FfnSources:
    """The matrices of a dense FFN, or of one expert."""

    up: Sequence[TensorView]  # the gate, if any, then up; or both, as alternating rows
    down: TensorView


@dataclass
class ExpertSources:
    routed: Sequence[FfnSources]
    shared: FfnSources | None = None
    biases: Vectors = field(default_factory=dict)  # a row for each routed expert


@dataclass
class WeightSources:
    vectors: Vectors = field(default_factory=dict)  # norms, biases and a router
    matrices: Matrices = field(default_factory=dict)


@dataclass
class LayerSources(WeightSources):
    mixer: MixerSources | None = None
    ffn: FfnSources | ExpertSources | None = None


class OuterSources(WeightSources):
    """The weights before the first layer and after the last."""


@dataclass(frozen=True)
class ModuleTensors:
    """The tensors whose names start with `prefix`. Each `name` parameter is relative to it.

    The getters check the tensor's shape and mark it as used. The adders also put it in `output`.
    """

    family: "Family"
    index: TensorIndex
    prefix: str
    output: WeightSources

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.index

    def get_submodule(self, name: str) -> "ModuleTensors":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def get_parent(self) -> "ModuleTensors":
        return replace(self, prefix=re.sub(r"[^.]+\.$", "", self.prefix))

    def get(self, name: str, *shape: int) -> TensorView:
        return self.index.get(self.prefix + name, *shape)

    def get_weight(self, name: str, row_count: int = 0, column_count: int = 0) -> TensorView:
        """Return the matrix `name`.weight. A count of 0 means the hidden size."""
        hidden_size = self.family.hidden_size
        return self.get(f"{name}.weight", row_count or hidden_size, column_count or hidden_size)

    def unstack(self, name: str, *shape: int) -> list[TensorView]:
        return self.index.unstack(self.prefix + name, *shape)

    def ignore_tensors(self, *names: str) -> None:
        self.index.ignore(*(self.prefix + name for name in names))

    def set_vector(self, key: str, *views: TensorView) -> None:
        self.output.vectors[key] = list(views)

    def add_vector(self, key: str, name: str, *shape: int) -> None:
        self.set_vector(key, self.get(name, *shape))

    def add_norm(self, key: str, name: str, size: int = 0) -> None:
        """Add `name`.weight plus the family's `norm_offset`. `size` defaults to the hidden size."""
        weight = self.get(f"{name}.weight", size or self.family.hidden_size)
        offset = self.family.norm_offset
        self.set_vector(key, weight.map(lambda values: values + offset) if offset else weight)

    def set_matrix(self, role: TableRole, *rows: TensorView) -> None:
        self.output.matrices[role] = MatrixSources(list(rows))


class Family:
    """Reads a config into an `Architecture`, and finds each layer's tensors in a checkpoint."""

    class_names: ClassVar[tuple[str, ...]]  # the accepted `architectures` of config.json
    defaults: ClassVar[dict[str, Any]] = {}  # override the defaults in the `_read_*` methods
    aliases: ClassVar[dict[str, str]] = {}  # alias to key; the alias takes precedence
    supported_keys: ClassVar[tuple[str, ...]] = ()  # keys that are rejected in other families
    rename_rules: ClassVar[dict[str, str]] = {}  # regex substitutions for tensor names
    allows_auto_map = False  # its checkpoints' custom code is equivalent to transformers'
    partial_rotary = False  # whether transformers supports `partial_rotary_factor` for it
    norm_offset = 0.0  # added to its norms' weights
    layer_prefix, embedding_name = "layers", "embed_tokens"

    def __init__(self, config: Settings) -> None:
        self.architecture = self._read_architecture(config)
        self._mtp_layer = self._read_mtp_layer(config)

    def _read_architecture(self, config: Settings) -> Architecture:
        raise NotImplementedError

    def _read_mtp_layer(self, config: Settings) -> Layer | None:
        """Return the multi-token prediction (MTP) layer that a checkpoint may have."""
        return None

    def normalize_tensor_name(self, name: str) -> str:
        """Translate `name` from the checkpoint's spelling to the adapter's."""
        name = mtp.rename_as_layer(name, len(self.architecture.layers)) if self._mtp_layer else name
        for pattern, replacement in self.rename_rules.items():
            name = re.sub(pattern, replacement, name)
        return name

    @property
    def may_have_mtp(self) -> bool:
        return bool(self._mtp_layer)

    @property
    def candidate_layers(self) -> tuple[Layer, ...]:
        """The model's layers, then the MTP layer that its checkpoint may have."""
        return (*self.architecture.layers, *filter(None, [self._mtp_layer]))

    def enable_mtp(self) -> None:
        self.architecture = replace(self.architecture, mtp_layer=self._mtp_layer)

    def complete_architecture(self, tensors: TensorIndex) -> None:
        """Add to the architecture what `tensors` determine and the config does not."""
        without_mtp, used_names = self.architecture, set(tensors.used_names)
        if self._mtp_layer:
            self.enable_mtp()
            try:
                self.get_layer_sources(tensors, len(without_mtp.layers))
            except CheckpointError:  # many fine-tunes lack it, and the logits do not depend on it
                self.architecture, tensors.used_names = without_mtp, used_names

    def get_layer_sources(self, tensors: TensorIndex, index: int) -> LayerSources:
        """Return the weights of layer `index`. Raise CheckpointError for a bad or absent tensor."""
        sources = LayerSources()
        module = ModuleTensors(self, tensors, f"{self.layer_prefix}.{index}.", sources)
        self._add_layer(module, self.architecture.all_layers[index], sources)
        if index == len(self.architecture.layers):
            self._add_mtp_weights(module)
        return sources

    def get_outer_sources(self, tensors: TensorIndex) -> OuterSources:
        embedding, sources = self.architecture.embedding, OuterSources()
        module = ModuleTensors(self, tensors, "", sources)
        names = {TableRole.HEAD: "lm_head", TableRole.EMBEDDING: self.embedding_name}
        if embedding.tied:
            names = {TableRole.HEAD: f"{self.embedding_name}.weight|lm_head"}
        for role, name in names.items():
            weight = module.get_weight(name, embedding.vocab_size, embedding.projected_size)
            module.set_matrix(role, weight)
        self._add_outer_weights(module)
        return sources

    def _add_layer(self, module: ModuleTensors, layer: Layer, sources: LayerSources) -> None:
        raise NotImplementedError

    def _add_mtp_weights(self, module: ModuleTensors) -> None:
        """Add the weights that the MTP layer has in addition to an ordinary layer's."""

    def _add_outer_weights(self, module: ModuleTensors) -> None:
        """Add the weights outside the layers, other than the embedding and the head."""

    @property
    def hidden_size(self) -> int:
        return self.architecture.hidden_size

    def untie_head(self) -> None:
        """Give the head a separate matrix, regardless of `tie_word_embeddings`."""
        embedding = replace(self.architecture.embedding, tied=False)
        self.architecture = replace(self.architecture, embedding=embedding)
