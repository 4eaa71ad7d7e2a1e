"""Attention to the groups of tokens that an indexer selects, and to the last, incomplete group."""

from flashstream.architecture import Attention
from flashstream.decoder.batch import Batch
from flashstream.decoder.executor import Executor
from flashstream.decoder.mixers import cached_rows
from flashstream.decoder.mixers.attention import AttentionMixer
from flashstream.kernels.optional_ops import RowAttentionJob, RowAttentionParams
from flashstream.planning.workspace import SELECTED_INDICES
from flashstream.store.buffers import Tensor


class IndexedMixer(AttentionMixer):
    def __init__(self, executor: Executor, layer: int, spec: Attention) -> None:
        super().__init__(executor, layer, spec)
        assert spec.indexer and spec.rope
        self._index_sizes = spec.indexer.query_size, spec.indexer.input_size
        self._rope = cached_rows.HeadRope(executor.ops, spec.rope)
        self._cache = cached_rows.locate_cache(executor, layer, "kv")
        self._selector = cached_rows.GroupSelector(executor, layer, spec.indexer, self._rope)
        self._row_params = RowAttentionParams(
            head_count=spec.head_count,
            kv_head_count=spec.kv_head_count,
            value_dim=spec.head_dim,
            value_offset=spec.kv_size,
            scale=spec.scale,
            only_ungrouped=True,
            group_tokens=spec.indexer.key_pooling.group_size,
            top_k=spec.index_top_k,
        )

    def _attend(self, batch: Batch, qkv: Tensor, y: Tensor) -> None:
        spec, sizes, cache = self._spec, self._index_sizes, self._cache
        _, index_queries, index_inputs = qkv.split_columns(qkv.width - sum(sizes), *sizes)
        self._rope.apply(batch, qkv.slice_columns(0, y.width + spec.kv_size), spec.head_dim)
        self._norm_heads("index_query_norm", index_queries)
        index_keys = self._get_scratch(batch)["index_keys"]
        self._selector.select_groups(batch, index_queries, index_inputs, index_keys)
        queries, kv = qkv.split_columns(y.width, 2 * spec.kv_size)
        indices = batch.workspace.carried[SELECTED_INDICES]
        job = RowAttentionJob(self._row_params, queries, None, cache, cache, indices, y)
        cached_rows.attend_rows(self._ops, batch, job, kv)
