"""One layer: a mixer, an FFN, or both."""

from dataclasses import dataclass

from flashstream.architecture.mixers import Mixer
from flashstream.architecture.recurrent_mixers import Convolution
from flashstream.utils.activations import DRELU, FATRELU, Activation


@dataclass(frozen=True)
class DenseFfn:
    """A dense FFN, or one expert."""

    neuron_count: int
    activation: str = "silu"
    gated: bool = True
    activation_bound: float = 0.0  # the threshold or clamp of activations that have one

    @property
    def bounded_activation(self) -> Activation:
        return Activation(self.activation, self.activation_bound)

    @property
    def rows_per_neuron(self) -> int:
        """Rows of the up matrix per neuron. A gate row precedes its up row."""
        return 2 if self.gated else 1

    @property
    def up_row_count(self) -> int:
        return self.rows_per_neuron * self.neuron_count

    @property
    def has_exact_zeros(self) -> bool:
        """Whether a neuron whose gate is negative contributes exactly zero."""
        return self.activation in ("relu", "relu2", FATRELU, DRELU)


@dataclass(frozen=True)
class Router:
    expert_count: int
    top_k: int
    unnormalized: bool = False  # the selected scores are the weights; else they sum to 1
    scoring: str = "softmax"  # or "sigmoid", or "sqrt_softplus"
    scale: float = 1.0  # multiplies the experts' weights
    group_count: int = 1  # the best `top_k_groups` groups of experts are selected first
    top_k_groups: int = 1
    hashed: bool = False  # a table gives each token's experts, and the scores only weight them


@dataclass(frozen=True)
class RoutedFfn:
    """A mixture of experts."""

    expert: DenseFfn
    router: Router
    shared: DenseFfn | None = None  # the expert that every token uses


@dataclass(frozen=True)
class NgramEmbedding:
    """Embeddings of the n-grams that end at a token, looked up by hash."""

    multipliers: tuple[int, ...]  # hash coefficients, from the current token backwards
    table_sizes: tuple[int, ...]  # rows per head, shortest n-grams first
    head_dim: int
    boundary_token: int  # no n-gram extends back past this token
    convolution: Convolution

    @property
    def embedding_size(self) -> int:
        return len(self.table_sizes) * self.head_dim


@dataclass(frozen=True)
class Layer:
    mixer: Mixer | None
    ffn: DenseFfn | RoutedFfn | None
    ngrams: NgramEmbedding | None = None  # added before the mixer

    @property
    def state_floats(self) -> int:
        """The size of the recurrent state: the mixer's, then the n-gram convolution's."""
        parts = self.mixer, self.ngrams and self.ngrams.convolution
        return sum(part.state_floats for part in parts if part)
