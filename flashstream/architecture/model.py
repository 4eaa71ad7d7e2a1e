"""A complete model: the embedding, the layers, the norms and the head."""

from dataclasses import dataclass
from functools import cached_property

from flashstream.architecture.layers import DenseFfn, Layer, RoutedFfn
from flashstream.architecture.mixers import Attention, Mixer, Rope


@dataclass(frozen=True)
class Embedding:
    vocab_size: int
    tied: bool  # the head's rows are the embeddings too
    scale: float = 1.0
    projected_size: int = 0  # the embedding width, if it is projected to the hidden size; or 0
    learned_positions: bool = False
    position_offset: int = 0  # the row of position 0, where positions are learned
    per_layer_size: int = 0  # the width of an additional embedding for each layer; or 0


@dataclass(frozen=True)
class Norm:
    epsilon: float
    centred: bool = False  # LayerNorm; else RMSNorm
    pre_norm: bool = True  # else it follows the residual sum
    final: bool = True  # before the head
    output_epsilon: float = 0.0  # for the norms after the branches; 0 means `epsilon`


@dataclass(frozen=True)
class GatedStreams:
    """Several residual streams. A branch reads them through low-rank gates."""

    count: int
    rank: int


@dataclass(frozen=True)
class HyperStreams:
    """Several residual streams, which each branch also mixes (arXiv 2512.24880)."""

    count: int
    sinkhorn_iterations: int
    epsilon: float


@dataclass(frozen=True)
class QueryScaling:
    """Queries are scaled by 1 + rate * ln(1 + position // period)."""

    rate: float
    period: int


@dataclass(frozen=True)
class Architecture:
    family: str
    hidden_size: int
    max_context: int
    embedding: Embedding
    layers: tuple[Layer, ...]
    norm: Norm
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # c, where the scaled logits become c * tanh(logits / c)
    streams: GatedStreams | HyperStreams | None = None
    query_scaling: QueryScaling | None = None
    mtp_layer: Layer | None = None  # for multi-token prediction. Its index is len(layers).

    @property
    def vocab_size(self) -> int:
        return self.embedding.vocab_size

    @property
    def residual_size(self) -> int:
        """The width of a token's hidden state, over all residual streams."""
        return self.hidden_size * (self.streams.count if self.streams else 1)

    @property
    def all_layers(self) -> tuple[Layer, ...]:
        return (*self.layers, self.mtp_layer) if self.mtp_layer else self.layers

    @cached_property
    def dense_ffns(self) -> dict[int, DenseFfn]:
        """The dense FFNs, by layer index."""
        ffns = enumerate(layer.ffn for layer in self.layers)
        return {index: ffn for index, ffn in ffns if isinstance(ffn, DenseFfn)}

    @cached_property
    def routed_ffns(self) -> dict[int, RoutedFfn]:
        """The mixtures of experts, by layer index."""
        ffns = enumerate(layer.ffn for layer in self.layers)
        return {index: ffn for index, ffn in ffns if isinstance(ffn, RoutedFfn)}

    @cached_property
    def hashed_layers(self) -> list[int]:
        return [index for index, ffn in self.routed_ffns.items() if ffn.router.hashed]

    @cached_property
    def distinct_mixers(self) -> tuple[Mixer, ...]:
        return tuple(dict.fromkeys(layer.mixer for layer in self.all_layers if layer.mixer))

    @cached_property
    def distinct_ffns(self) -> tuple[DenseFfn | RoutedFfn, ...]:
        return tuple(dict.fromkeys(layer.ffn for layer in self.all_layers if layer.ffn))

    @cached_property
    def ropes(self) -> tuple[Rope, ...]:
        return tuple(dict.fromkeys(rope for mixer in self.distinct_mixers for rope in mixer.ropes))

    @cached_property
    def short_context(self) -> int:
        """The longest sequence for which every RoPE keeps its initial frequencies."""
        lengths = filter(None, (rope.short_context for rope in self.ropes))
        return min(lengths, default=self.max_context)

    @cached_property
    def is_recurrent(self) -> bool:
        return any(layer.state_floats for layer in self.layers)

    @cached_property
    def stateful_layer_count(self) -> int:
        """The layers up to the last with a cache or state. Later ones affect only the logits."""

        def has_state(mixer: Mixer | None) -> bool:
            return mixer.kv_layer is None if isinstance(mixer, Attention) else bool(mixer)

        return max(n + 1 for n, layer in enumerate(self.all_layers) if has_state(layer.mixer))

    @cached_property
    def has_shared_kv(self) -> bool:
        """Whether a layer attends to another's keys and values."""
        mixers = self.distinct_mixers
        return any(isinstance(mixer, Attention) and mixer.kv_layer is not None for mixer in mixers)

    @property
    def has_plain_layers(self) -> bool:
        """Whether every layer has a dense FFN, and one hidden state as its only input."""
        has_extra_inputs = self.streams or self.embedding.per_layer_size or self.has_shared_kv
        return len(self.dense_ffns) == len(self.layers) and not has_extra_inputs

    @property
    def has_exact_zeros(self) -> bool:
        """Whether its layers are plain, and their inactive neurons contribute exactly zero."""
        return self.has_plain_layers and all(f.has_exact_zeros for f in self.dense_ffns.values())
