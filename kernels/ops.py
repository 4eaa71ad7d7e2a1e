"""`Ops`: the operators of a backend, and their arguments.

Unless a contract says otherwise:
- A `Tensor` is float32 [token, width] in `Device.memory`, with the stride of `Tensor.get_stride`.
  The caller owns it. An operator may overwrite its padding, up to a multiple of 16 columns.
- `y` is the output. A `Handle` comes from `bind_matrix`; a vector is a handle with one float32 row.
- An operator only queues launches (see `Device`), and a token's result depends on no other row.
- Shapes are not checked. A value that overflows becomes NaN or infinity, and propagates.
- An operator that the backend's `Capabilities` omit raises `UnsupportedError`. A backend that
  allocates temporaries raises `FlashStreamError` when its memory is exhausted.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from flashstream.kernels.expert_table import ExpertCacheTable
from flashstream.kernels.optional_ops import ConvolutionOps, Handle, ResidualStreamOps, RowOps
from flashstream.kernels.prediction_table import PredictionJob
from flashstream.kernels.span_table import SpanSlot
from flashstream.store.buffers import Routes, Tensor
from flashstream.store.layouts import GROUP, Matrix
from flashstream.utils.activations import Activation


class Placement(NamedTuple):
    """The location of a matrix: int64 tables that kernels read, and that their owner updates."""

    chunk_addresses: np.ndarray  # before the matrix's offset is added
    scale_addresses: np.ndarray | None = None  # of the scales of each block of columns
    selected_counts: np.ndarray | None = None  # the chunks in use at the front of each group
    tile_sizes: np.ndarray | None = None  # per chunk or 32 neurons: the chunks in its tile, or 0
    chunk_bytes: int = 0  # 0 if the chunks never move, so that a backend may keep a copy
    selection_group_size: int = GROUP  # chunks in each group of `selected_counts`


class AttentionParams(NamedTuple):
    """One layer's causal attention over the paged KV cache."""

    head_count: int
    kv_head_count: int
    head_dim: int
    scale: float  # of the scores
    pool_index: int = 0  # the layer's row of the block table
    page_offset: int = 0  # of the layer's keys and values in each page, in bytes
    kv_bits: int = 16  # float16, or 8-bit codes with a scale for each token and head
    rotary_dim: int = 0
    window: int = 0  # the tokens that a query sees, itself included; 0 for all
    writes_kv: bool = True  # if not, `qkv` has only queries, and the cache is another layer's
    sinks: Handle = None  # a vector [head]: the score of an extra key whose value is zero
    # An 8-bit cache can omit the biases that `qkv` includes, which keeps their precision.
    qkv_bias: Handle = None
    removes_key_bias: bool = False
    removes_value_bias: bool = False
    bias_angles: int = 0  # `PageAngles.address`, if a removed key bias is rotated
    bias_frequencies: int = 0  # `PageAngles.frequencies_address`, likewise
    # Vectors [head_dim] for RMS norms of each head before RoPE.
    query_norm: Handle = None
    key_norm: Handle = None
    value_norm: Handle = None
    norm_epsilon: float = 0.0


class DeltaNetParams(NamedTuple):
    """One layer's Gated DeltaNet."""

    key_head_count: int
    value_head_count: int
    key_dim: int
    value_dim: int
    tap_count: int  # of the convolution
    interleaves_heads: bool  # value head i uses key head i % key_head_count; else neighbours share
    taps: Handle  # [tap, channel], the earliest token's first
    decay: Handle  # a vector [value head]
    step_bias: Handle  # a vector [value head]
    state_offset: int  # of the layer's part of a sequence's state, in bytes


class FfnJob(NamedTuple):
    """The operands of an FFN, or of a layer's experts, whose rows are (token, expert) pairs."""

    matrices: dict[str, Handle]  # "up" and "down", and optionally "up_bias" and "down_bias"
    activation: Activation
    x: Tensor  # [token, hidden_size]
    packed: Tensor  # workspace for the packed `x`
    gate_up: Tensor  # workspace [row, up rows]; gate and up alternate
    hidden: Tensor  # workspace [row, neuron]
    packed_hidden: Tensor  # workspace for the packed `hidden`
    y: Tensor  # [row, hidden_size]


class NeuronRange(NamedTuple):
    """The slots `start` up to `end` of an FFN's neurons."""

    start: int
    end: int
    neurons: np.ndarray | None  # int64: the neuron in each slot; None if all are used, in order
    mask: Tensor  # bool [token, neuron]: the neurons that a token uses. Read only with `neurons`
    # Called with `start` and `end` when their unmasked activations are in `FfnJob.hidden`.
    on_activations: Callable[[int, int], None] | None = None


class SelectionJob(NamedTuple):
    """Selects the neurons whose score exceeds `cutoff - margin * max(error_ratio - 1, 0)`.

    A token's `error_ratio` sums `((gate - score - mean_error) * error_weight) ** 2` over `gates`.
    """

    scores: Tensor  # [token, neuron]
    gates: Tensor  # the true gates of the first neurons. Its width may be 0.
    # The host address of float32 vectors, concatenated: the cutoff and the margin of each neuron,
    # then the mean error and the error weight of each audited one.
    parameters: int
    mask: np.ndarray  # the output: contiguous bool [token, neuron]


class RouterParams(NamedTuple):
    """How a router's logits give experts and weights, as in the architecture's `Router`."""

    scoring: str = "softmax"
    normalizes_over_all: bool = False
    scale: float = 1.0
    group_count: int = 1
    groups_per_token: int = 1
    selection_bias: Handle = None  # a vector that is added to the scores, only for selection
    expert_scales: Handle = None  # a vector of factors on the weights


class RouterJob(NamedTuple):
    logits: Tensor  # [token, expert]
    params: RouterParams
    logit_bonuses: np.ndarray | None = None  # float32 [token, expert], added only for selection
    fixed_expert_ids: Tensor | None = None  # [token, rank], if the logits give only the weights
    expert_input: Tensor | None = None  # a GPU also sends it to the CPU, which computes misses


class Repacker(Protocol):
    def repack_tile(self, layout: Matrix, chunks: np.ndarray, target: int) -> None:
        """Write a quantised matrix's `chunks` (int64 addresses) as a tile at `target`, and wait."""


class Ops(Protocol):
    @property
    def rows(self) -> RowOps: ...

    @property
    def convolutions(self) -> ConvolutionOps: ...

    @property
    def streams(self) -> ResidualStreamOps: ...

    @property
    def repacker(self) -> Repacker | None:
        """None unless `matmul` is faster on weights that are repacked into tiles."""

    def bind_matrix(self, layout: Matrix, placement: Placement) -> Handle:
        """Return a handle that has a `layout` attribute, and refers to `placement`'s tables."""

    def interleave_matrices(self, first: Handle, second: Handle) -> Handle:
        """Return a handle for the matrix whose rows alternate between `first` and `second`."""

    def compute_checksums(self, address: int, chunk_bytes: int, count: int) -> Sequence[int]:
        """Return the CRC-32C of `count` chunks in host memory."""

    def embed(self, weights: Handle, row: int, scale: float, y: Tensor) -> None:
        """y[0] = scale * weights[row]"""

    def embed_rows(
        self, weights: Handle, rows: Sequence[int], scale: float, outputs: Sequence[Tensor]
    ) -> None:
        """`embed` each of `rows`, of which there is at least one, into its tensor in `outputs`."""

    def norm(
        self, x: Tensor, weight: Handle, epsilon: float, centred: bool, y: Tensor, size: int = 0
    ) -> None:
        """y = RMSNorm(x) * weight, or LayerNorm if `centred`. `y` may be `x`.

        Each group of `size` columns is normalised by itself, and `weight` repeats along the row.
        `size` defaults to the length of `weight`; only models with optional operators set it.
        """

    def clear(self, y: Tensor) -> None:
        """y = 0"""

    def copy(self, y: Tensor, x: Tensor) -> None:
        """y = x"""

    def scale(self, y: Tensor, factors: Handle) -> None:
        """y *= factors, a vector of length `y.width` or 1."""

    def add(self, y: Tensor, x: Tensor, scale: float) -> None:
        """y += scale * x. `x` may have more rows."""

    def add_bias(self, y: Tensor, bias: Handle) -> None:
        """y += bias, a vector."""

    def gate(self, y: Tensor, x: Tensor, kind: str) -> None:
        """y *= f(x), where `kind` is "plain", "sigmoid" or "silu". `x` may have one column."""

    def activate(self, activation: Activation, x: Tensor, y: Tensor) -> None:
        """y = activation(x). If `x` is twice as wide as `y`, it alternates gate and up."""

    def pack_input(self, x: Tensor, weights: Handle, workspace: Tensor) -> Tensor:
        """Return `x` in the form that `matmul` takes for `weights`, possibly in `workspace`."""

    def matmul(self, weights: Handle, packed: Tensor, y: Tensor, start: int, end: int) -> None:
        """y[:, start:end] = x @ weights[start:end].T, where `packed` is `pack_input(x, weights)`.

        `start` is the first row of a chunk. A backend may round `x` to 8 bits. It may also read `x`
        in place, so `x` must not change after `pack_input`, nor overlap `y`.
        """

    def attend(
        self, params: AttentionParams, qkv: Tensor, angles: int, span: SpanSlot, y: Tensor
    ) -> None:
        """For the rows of `span`: apply RoPE, write the KV cache, and attend. Clobbers `qkv`.

        `qkv` is [token, (query heads, key heads, value heads) * head_dim], and `y` is
        [token, head * head_dim]. `angles` is the address of unpadded float32
        [token, rotary_dim]: cosines, then sines. A page's layout is private to the backend.
        """

    def run_delta_net(self, params: DeltaNetParams, x: Tensor, span: SpanSlot, y: Tensor) -> None:
        """Advance the state of `span` through its `state_rows`, and write those rows of `y`.

        A row of `x` has the queries, keys, values, output gates, b and a. `y` is
        [token, value head * value_dim]. A state's layout is private to the backend.
        """

    def select_neurons(self, job: SelectionJob) -> None:
        """Fill `job.mask`, and wait for that."""

    def begin_neurons(self, job: FfnJob) -> None:
        """Prepare `job.x` for `run_neurons`."""

    def run_neurons(self, job: FfnJob, neuron_range: NeuronRange) -> None:
        """Accumulate the output of `neuron_range`. A job's ranges ascend from slot 0."""

    def end_neurons(self, job: FfnJob) -> None:
        """Make `job.y` the sum of all ranges, without "down_bias"."""

    def compute_router_logits(
        self, h: Tensor, weights: Handle, bias: Handle, packed: Tensor, y: Tensor
    ) -> None:
        """y = h @ weights.T + bias, for resident `weights`. `packed` is as for `pack_input`."""

    def route(self, job: RouterJob, routes: Routes) -> None:
        """Select each token's `routes.top_k` experts, and give each (token, expert) pair a row.

        Writes `expert_indices`, `weights`, `row_indices`, `token_indices` and `expert_offsets`.
        """

    def combine(self, y: Tensor, outputs: Tensor, routes: Routes, scale: float) -> None:
        """y[token] += scale * the sum over ranks of weight * outputs[row]. Their strides match."""


class PredictionOps(Protocol):
    """Predicts which experts a layer will select. `estimators` are one layer's, by depth."""

    def bind_router(
        self, estimators: np.ndarray, params: RouterParams, logit_bias: Handle = None
    ) -> None:
        """Set the router of `estimators`. Only `compute_early_logits` adds `logit_bias`."""

    def compute_early_logits(self, job: PredictionJob, x: Tensor, epsilon: float) -> None:
        """Fill `job.logits` from the hidden state `x`, by an RMS norm and the routers' copies."""

    def predict_experts(self, job: PredictionJob) -> None:
        """Replace the prediction of each layer of `job` in its cache, from `job.logits`."""

    def predict_fixed_experts(self, expert_ids: Tensor, table: ExpertCacheTable) -> None:
        """Replace the prediction of `table` by `expert_ids` [token, rank], with probability 1."""

    def update_estimators(
        self, estimators: np.ndarray, routes: Routes, token_count: int, logits: Tensor | None
    ) -> None:
        """Train on the last token's `routes`. Without `logits`, only the calibration changes."""


class CpuExpertOps(Ops, Protocol):
    """The CPU's operators, which look experts up in RAM. A GPU has `GpuExpertOps` instead."""

    @property
    def predictions(self) -> PredictionOps: ...

    def resolve_experts(self, routes: Routes, token_count: int, table: ExpertCacheTable) -> None:
        """Write `routes.active_experts`, count their uses in `table`, and list its `missing` ones.

        An expert index of -1 is ignored. If the cache `demands_on_lookup`, their reads start.
        """

    def begin_experts(self, job: FfnJob) -> None:
        """Prepare `job.x` for `matmul_id`."""

    def matmul_id(
        self, job: FfnJob, routes: Routes, table: ExpertCacheTable, expected_count: int
    ) -> None:
        """job.y[row] = down[e] @ activation(up[e] @ job.x[token]), for each row's token and expert.

        If the cache `demands_on_lookup`, the launches wait for missing experts. Otherwise each
        call computes what is newly loaded. It submits its launches. `expected_count` estimates
        the experts that are loaded, to size the tasks.
        """
