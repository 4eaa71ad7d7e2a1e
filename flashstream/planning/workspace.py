"""The addresses of the tensors of one pass."""

import copy
from typing import NamedTuple

from flashstream.architecture import Architecture, DenseFfn, GatedStreams, HyperStreams, RoutedFfn
from flashstream.planning.bump_allocator import BumpAllocator
from flashstream.store.buffers import Routes, Tensor
from flashstream.store.layouts import LANES

MAX_PASS_TOKENS = 512  # or per batch, in a layer-major pass
MAX_GPU_BATCH_TOKENS, MAX_GPU_PASS_TOKENS = 2048, 16384  # in a layer-major pass
MAX_GRAPH_TOKENS = 16  # in a pass that is captured as a graph
MAX_GRAPHS = 4  # that a decoder caches

# The tensors that a token may carry from layer to layer, beside its hidden state.
LAYER_EMBEDDINGS = "layer_embeddings"
ROUTES = "routes"  # its experts in the hash-routed layers
SELECTED_INDICES = "selected_indices"  # the positions that an indexer selected
QUERY_SCALES = "query_scales"
EMBEDDED = "embedded"  # its embedding, for multi-token prediction


class FfnTensors(NamedTuple):
    gate_up: Tensor
    hidden: Tensor


class DenseTensors(NamedTuple):
    ffn: FfnTensors
    packed_hidden: Tensor
    mask: Tensor  # a byte for each [token, neuron]


class RoutedTensors(NamedTuple):
    experts: FfnTensors
    packed_hidden: Tensor
    shared: FfnTensors
    scores: Tensor
    routes: Routes


def _compute_max_input_width(model: Architecture) -> int:
    """Return the widest matmul input, except for down projections, which have their own buffer."""
    widths = [model.residual_size, model.embedding.projected_size, model.embedding.per_layer_size]
    widths += [_compute_gate_width(model), _compute_ngram_width(model)]
    for mixer in model.distinct_mixers:
        widths += [mixer.output_size, *mixer.scratch_widths.values()]
        widths += [mixer.input_size] if mixer.scratch_widths else []  # a slice may be an input
    for ffn in model.distinct_ffns:
        if isinstance(ffn, RoutedFfn) and ffn.shared:
            widths.append(ffn.shared.neuron_count)
    return max(widths)


def _compute_ngram_width(model: Architecture) -> int:
    return max((layer.ngrams.embedding_size for layer in model.layers if layer.ngrams), default=0)


def _compute_gate_width(model: Architecture) -> int:
    match model.streams:
        case GatedStreams(count, rank):
            return rank + count
        case HyperStreams(count):
            return (2 + count) * count
    return 0


def _compute_carried_widths(model: Architecture) -> dict[str, int]:
    routers = [model.routed_ffns[layer].router for layer in model.hashed_layers]
    widths = {
        LAYER_EMBEDDINGS: len(model.layers) * model.embedding.per_layer_size,
        ROUTES: sum(router.top_k for router in routers),
        SELECTED_INDICES: max(mixer.index_top_k for mixer in model.distinct_mixers),
        QUERY_SCALES: int(bool(model.query_scaling)),
        EMBEDDED: model.hidden_size if model.mtp_layer else 0,
    }
    return {name: width for name, width in widths.items() if width}


class Workspace:
    """The tensors for `token_count` tokens from address `start`, with `output_count` logits rows.

    In a layer-major pass those tokens are one batch of `carried_count`.
    """

    def __init__(
        self,
        model: Architecture,
        token_count: int,
        output_count: int,
        start: int = 0,
        carried_count: int = 0,
    ) -> None:
        self._memory = memory = BumpAllocator(start, alignment=64)
        self._token_count, allocate = token_count, self._allocate_tensor
        row_count, widths = carried_count or token_count, _compute_carried_widths(model)
        self.x = allocate(model.residual_size, row_count)
        angle_counts = {rope: row_count * rope.rotary_dim + LANES for rope in model.ropes}
        self.angles = {rope: memory.allocate(4 * count) for rope, count in angle_counts.items()}
        self.carried = {name: allocate(width, row_count) for name, width in widths.items()}

        routed = [ffn for ffn in model.distinct_ffns if isinstance(ffn, RoutedFfn)]
        top_k = max((ffn.router.top_k for ffn in routed), default=1)
        self.normed = allocate(model.hidden_size)
        self.packed = allocate(_compute_max_input_width(model))
        self.embedded = allocate(model.embedding.projected_size)
        self.result = allocate(model.hidden_size, token_count * top_k)
        self.shared_result = allocate(model.hidden_size * any(ffn.shared for ffn in routed))
        gate_width = _compute_gate_width(model)
        self.stream_scratch = self._allocate_pair(model.residual_size if model.streams else 0)
        self.stream_gates, self.lookahead_stream_gates = self._allocate_pair(gate_width)
        self.mtp = self._allocate_pair(model.residual_size if model.mtp_layer else 0)

        # The mixers, the FFNs and the head run one after another, so their tensors overlap.
        overlap_start = memory.offset
        self._allocate_mixers(model)
        memory.offset = overlap_start
        self.layer_projection = allocate(widths.get(LAYER_EMBEDDINGS, 0))
        self.dense: dict[int, DenseTensors] = {}  # by index in `model.distinct_ffns`
        self.routed: dict[int, RoutedTensors] = {}
        for index, ffn in enumerate(model.distinct_ffns):
            memory.offset = overlap_start
            if isinstance(ffn, RoutedFfn):
                self.routed[index] = self._allocate_routed(ffn)
            else:
                self.dense[index] = self._allocate_dense(ffn)
        memory.offset = overlap_start
        self.logits = allocate(model.vocab_size, output_count)
        self.draft_embedding = allocate(model.residual_size * bool(routed), 1)  # of the next token
        self.nbytes = memory.peak - start

    def slice_batch(self, start: int) -> "Workspace":
        """Return a view whose carried tensors have only the batch that begins at token `start`."""
        batch, count = copy.copy(self), self._token_count
        batch.x = self.x.slice_rows(start, count)
        batch.angles = {rope: a + 4 * start * rope.rotary_dim for rope, a in self.angles.items()}
        batch.carried = {name: t.slice_rows(start, count) for name, t in self.carried.items()}
        return batch

    def _allocate_tensor(self, width: int, row_count: int | None = None) -> Tensor:
        row_count = self._token_count if row_count is None else row_count
        stride = Tensor.get_stride(width)
        address = self._memory.allocate(row_count * stride if width else 0)
        return Tensor(address, row_count, width, stride)

    def _allocate_pair(self, width: int) -> tuple[Tensor, Tensor]:
        return self._allocate_tensor(width), self._allocate_tensor(width)

    def _allocate_mixers(self, model: Architecture) -> None:
        memory, allocate, mixers = self._memory, self._allocate_tensor, model.distinct_mixers
        self.scratch_state = memory.allocate(4 * max(layer.state_floats for layer in model.layers))
        overlap_start, ngram_width = memory.offset, _compute_ngram_width(model)
        key_value_width = (model.residual_size + model.hidden_size) * bool(ngram_width)
        self.ngrams = allocate(ngram_width), allocate(key_value_width)
        memory.offset = overlap_start
        self.qkv = allocate(max(mixer.input_size for mixer in mixers))
        self.mixer_output = allocate(max(mixer.output_size for mixer in mixers))
        overlap_start, self.scratch = memory.offset, list[dict[str, Tensor]]()  # one per mixer
        for mixer in mixers:
            memory.offset = overlap_start
            self.scratch.append({name: allocate(n) for name, n in mixer.scratch_widths.items()})

    def _allocate_ffn(self, ffn: DenseFfn, row_count: int) -> FfnTensors:
        gate_up = self._allocate_tensor(ffn.up_row_count, row_count)
        return FfnTensors(gate_up, self._allocate_tensor(ffn.neuron_count, row_count))

    def _allocate_dense(self, ffn: DenseFfn) -> DenseTensors:
        row_count, width = self._token_count, ffn.neuron_count
        tensors, packed = self._allocate_ffn(ffn, row_count), self._allocate_tensor(width)
        mask = Tensor(self._memory.allocate(row_count * width), row_count, width, width)
        return DenseTensors(tensors, packed, mask)

    def _allocate_routed(self, ffn: RoutedFfn) -> RoutedTensors:
        memory, router, use_count = self._memory, ffn.router, self._token_count * ffn.router.top_k
        scores = self._allocate_tensor(router.expert_count)
        lengths = *[use_count] * 4, router.expert_count + 1, *[use_count + 1] * 4
        routes = Routes(router.top_k, *(memory.allocate(8 * length) for length in lengths))
        overlap_start = memory.offset  # the shared expert finishes before the others begin
        shared = self._allocate_ffn(ffn.shared or ffn.expert, self._token_count * bool(ffn.shared))
        memory.offset = overlap_start
        experts = self._allocate_ffn(ffn.expert, use_count)
        packed = self._allocate_tensor(ffn.expert.neuron_count, use_count)
        return RoutedTensors(experts, packed, shared, scores, routes)


def compute_carried_bytes(model: Architecture) -> int:
    """Return the bytes per token that a layer-major pass carries from layer to layer."""
    widths = model.residual_size, *_compute_carried_widths(model).values()
    return sum(map(Tensor.get_stride, widths)) + sum(4 * rope.rotary_dim for rope in model.ropes)


def compute_max_tokens(
    model: Architecture, output_count: int, available_bytes: int, limit: int | None = None
) -> int:
    """Return the batch size, with up to `output_count` outputs, that fits `available_bytes`."""
    count = limit or MAX_PASS_TOKENS
    while count > 1 and Workspace(model, count, min(count, output_count)).nbytes > available_bytes:
        count = count * 7 // 8
    return count
