"""The operators that only some models need, and that a backend may lack.

The conventions of `ops.py` apply. An operator with a `span` takes the whole batch's tensors, and
reads and writes only that span's rows.
"""

from typing import Any, NamedTuple, Protocol

from flashstream.kernels.span_table import SpanSlot
from flashstream.store.buffers import Tensor

Handle = Any  # a matrix or a vector, from `Ops.bind_matrix`


class RowCache(NamedTuple):
    """One layer's float16 rows in the KV pages. A group's row is in the page of its last token."""

    pool_index: int  # the row of the block table
    page_offset: int  # in bytes
    width: int
    tokens_per_row: int = 1


class RopeParams(NamedTuple):
    """RoPE on the first `rotary_dim` dimensions of each head."""

    head_count: int
    head_stride: int  # in floats
    rotary_dim: int
    interleaved: bool  # whether a pair is two neighbours; else they are rotary_dim / 2 apart
    inverse: bool = False


class PoolingParams(NamedTuple):
    """As the architecture's `Pooling`."""

    tokens_per_row: int
    overlapped: bool
    biases: Handle  # of the gates, [index in the group, gate]; None for a plain mean


class RowAttentionParams(NamedTuple):
    """What each query attends to: recent tokens, and selected groups of earlier ones."""

    head_count: int
    kv_head_count: int
    value_dim: int
    value_offset: int  # floats from a key to its value in a cached row
    scale: float
    sinks: Handle = None  # a vector [head]
    window: int = 0  # recent tokens, or 0 for all
    only_ungrouped: bool = False  # whether the recent tokens are those after the last full group
    group_tokens: int = 0  # 0 if it attends to no groups
    top_k: int = 0  # 0 if it attends to every full group


class RowAttentionJob(NamedTuple):
    params: RowAttentionParams
    queries: Tensor  # [token, head * dim]
    extra_queries: Tensor | None  # each head's last dimensions, if they are stored apart
    recent: RowCache
    grouped: RowCache  # has a row for each group, or for each token of a group
    group_indices: Tensor | None  # int32 [token, top_k], from `select_groups`
    y: Tensor  # [token, head * value_dim]


class RowOps(Protocol):
    """Attention over cached rows, which are stored untransposed so that any can be selected."""

    def apply_rope(self, params: RopeParams, x: Tensor, angles: int) -> None:
        """Rotate `x` in place. `angles` is as for `Ops.attend`."""

    def store_rows(self, cache: RowCache, x: Tensor, span: SpanSlot) -> None:
        """Write to `cache` the rows of `x` whose tokens end a group."""

    def pool_rows(self, params: PoolingParams, inputs: RowCache, span: SpanSlot, y: Tensor) -> None:
        """Write the pooled `inputs` for each token that ends a group, and zeros for the others.

        A cached input has values, then gates if there are `biases`; overlapped, two of each.
        """

    def select_groups(
        self, keys: RowCache, queries: Tensor, weights: Tensor | None, span: SpanSlot, y: Tensor
    ) -> None:
        """Write to int32 `y` the `y.width` full groups with the highest scores, in any order.

        A score sums weights[head] * ReLU(query[head] . key). Without `weights`, each is 1.
        """

    def attend(self, job: RowAttentionJob, span: SpanSlot) -> None:
        """Attend to rows that `store_rows` has already written."""


class ConvolutionParams(NamedTuple):
    channel_count: int
    tap_count: int
    dilation: int
    taps: Handle  # [tap, channel], the earliest token's first
    bias: Handle  # a vector, or None
    applies_silu: bool
    state_offset: int  # of its part of a sequence's state, in bytes


class ScanParams(NamedTuple):
    """One layer's Mamba-2 scan. Each vector is [head]."""

    head_count: int
    head_dim: int
    state_size: int
    group_count: int
    decay: Handle
    step_bias: Handle
    skip: Handle
    state_offset: int  # of its part of a sequence's state, in bytes


class ConvolutionOps(Protocol):
    """Each advances the state of `span` through its `state_rows`, and writes those rows of `y`."""

    def convolve(self, params: ConvolutionParams, x: Tensor, span: SpanSlot, y: Tensor) -> None:
        """Apply a causal convolution to each channel. `y` must not overlap `x`."""

    def scan(
        self, params: ScanParams, x: Tensor, step_sizes: Tensor, span: SpanSlot, y: Tensor
    ) -> None:
        """Run the scan. A row of `x` has the inputs, B and C; `step_sizes` is [token, head]."""


class SinkhornParams(NamedTuple):
    """Sinkhorn normalisation, which divides rows and columns by their sums, alternately."""

    iteration_count: int
    epsilon: float


class ResidualStreamOps(Protocol):
    """`streams` is [token, stream * hidden_size]."""

    def reduce_streams(
        self, streams: Tensor, gates: Tensor | None, floor: float, y: Tensor
    ) -> None:
        """y = the sum of the streams, weighted by sigmoid(gates) + `floor` if there are `gates`."""

    def add_to_streams(
        self, streams: Tensor, x: Tensor, gates: Tensor, sinkhorn: SinkhornParams | None
    ) -> None:
        """streams[i] += 2 * sigmoid(gates[i]) * x

        With `sinkhorn`, scores [source, target] follow the gates, and mix the streams first.
        """

    def gate_by_similarity(self, streams: Tensor, keys: Tensor, values: Tensor, y: Tensor) -> None:
        """y[i] = sigmoid(signed_sqrt(streams[i] . keys[i] / sqrt(hidden_size))) * values

        `keys` and `values` have the same stride.
        """
