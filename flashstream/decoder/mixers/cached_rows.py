"""The steps that latent, compressed and indexed attention share."""

from typing import NamedTuple

from flashstream.architecture import Indexer, Pooling, Rope
from flashstream.decoder.batch import Batch
from flashstream.decoder.executor import Executor
from flashstream.kernels.ops import Ops
from flashstream.kernels.optional_ops import PoolingParams, RopeParams, RowAttentionJob, RowCache
from flashstream.planning.workspace import SELECTED_INDICES
from flashstream.store.buffers import Tensor


class HeadRope(NamedTuple):
    """RoPE on the first dimensions of each head, or on the last ones."""

    ops: Ops
    rope: Rope
    at_end: bool = False

    def apply(self, batch: Batch, x: Tensor, head_dim: int, inverse: bool = False) -> None:
        ops, rope, at_end = self
        head_count, rotary_dim = x.width // head_dim, rope.rotary_dim
        params = RopeParams(head_count, head_dim, rotary_dim, rope.interleaved, inverse)
        rotated = x.slice_columns((head_dim - rotary_dim) * at_end, rotary_dim)
        ops.rows.apply_rope(params, rotated, batch.workspace.angles[rope])


def locate_cache(executor: Executor, layer: int, name: str) -> RowCache:
    mixer = executor.model.all_layers[layer].mixer
    assert mixer
    width, tokens_per_row, _ = mixer.cache_specs[name]
    location = executor.plan.kv_layout.locate_page_part(layer, name, executor.is_draft)
    return RowCache(*location, width, tokens_per_row)


def attend_rows(
    ops: Ops, batch: Batch, job: RowAttentionJob, kv: Tensor, pooled: Tensor | None = None
) -> None:
    """Write `kv` to `job.recent` and any `pooled` rows to `job.grouped`, and attend.

    It takes one span at a time, as a later branch of a tree overwrites an earlier one's rows.
    """
    for span in batch.span_slots:
        ops.rows.store_rows(job.recent, kv, span)
        if pooled:
            ops.rows.store_rows(job.grouped, pooled, span)
        ops.rows.attend(job, span)


class RowPooler:
    """Computes a row for each full group of tokens. Its vectors' names begin with `name`."""

    def __init__(
        self, executor: Executor, layer: int, name: str, pooling: Pooling, rope: HeadRope
    ) -> None:
        self._executor, vectors = executor, executor.get_vectors(layer)
        self.cache = locate_cache(executor, layer, name)
        self._rope = rope._replace(rope=pooling.derive_rope(rope.rope))
        self._norm, self._norm_bias = vectors[f"{name}_norm"], vectors.get(f"{name}_norm_bias")
        group_size, biases = pooling.group_size, vectors.get(f"{name}_biases")
        self._params = PoolingParams(group_size, pooling.overlapped, biases)
        self._inputs = locate_cache(executor, layer, f"{name}_inputs") if group_size > 1 else None

    def compute_rows(self, batch: Batch, x: Tensor, y: Tensor) -> Tensor:
        """Return `y`, which has the row for `cache` of each token that ends a group."""
        ops, epsilon = self._executor.ops, self._executor.model.norm.epsilon
        if self._inputs:
            for span in batch.span_slots:
                ops.rows.store_rows(self._inputs, x, span)
                ops.rows.pool_rows(self._params, self._inputs, span, y)
        ops.norm(y if self._inputs else x, self._norm, epsilon, bool(self._norm_bias), y)
        if self._norm_bias:
            ops.add_bias(y, self._norm_bias)
        self._rope.apply(batch, y, y.width)
        return y


class GroupSelector:
    """Runs an indexer. Its selection stays in the workspace until another replaces it."""

    def __init__(self, executor: Executor, layer: int, spec: Indexer, rope: HeadRope) -> None:
        self._rows, self._spec, self._rope = executor.ops.rows, spec, rope
        self._keys = RowPooler(executor, layer, "index", spec.key_pooling, rope)

    def select_groups(self, batch: Batch, queries: Tensor, inputs: Tensor, keys: Tensor) -> None:
        """`inputs` has the keys' inputs, then any head weights. Overwrites `queries` and `keys`."""
        spec, cache = self._spec, self._keys.cache
        key_inputs, weights = inputs.split_columns(spec.key_pooling.input_size, spec.head_count)
        self._keys.compute_rows(batch, key_inputs, keys)
        self._rope.apply(batch, queries, spec.key_pooling.output_size)
        y = batch.workspace.carried[SELECTED_INDICES].slice_columns(0, spec.top_k)
        for span in batch.span_slots:
            self._rows.store_rows(cache, keys, span)
            self._rows.select_groups(cache, queries, weights if spec.weighted else None, span, y)
