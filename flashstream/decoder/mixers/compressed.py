"""DeepSeek V4's attention: to a window of tokens, and to pooled groups of all the earlier ones."""

from flashstream.architecture import CompressedAttention
from flashstream.decoder.batch import Batch
from flashstream.decoder.executor import Executor
from flashstream.decoder.mixers import cached_rows
from flashstream.decoder.mixers.base import MixerBlock
from flashstream.decoder.mixers.cached_rows import GroupSelector, HeadRope, RowPooler
from flashstream.kernels.optional_ops import RowAttentionJob, RowAttentionParams
from flashstream.planning.workspace import SELECTED_INDICES
from flashstream.store.buffers import Tensor
from flashstream.store.roles import TableRole


class CompressedMixer(MixerBlock):
    def __init__(self, executor: Executor, layer: int, spec: CompressedAttention) -> None:
        super().__init__(executor, layer, spec)
        self._spec, self._cache = spec, cached_rows.locate_cache(executor, layer, "kv")
        self._rope = rope = HeadRope(executor.ops, spec.rope, at_end=True)
        self._pooler = spec.pooling and RowPooler(executor, layer, "pooled", spec.pooling, rope)
        self._selector = spec.indexer and GroupSelector(executor, layer, spec.indexer, rope)
        self._params = RowAttentionParams(
            head_count=spec.head_count,
            kv_head_count=1,
            value_dim=spec.head_dim,
            value_offset=0,
            scale=spec.head_dim**-0.5,
            sinks=self._vectors["sinks"],
            window=spec.window,
            group_tokens=spec.pooling.group_size if spec.pooling else 0,
            top_k=spec.index_top_k,
        )

    def _mix_tokens(self, batch: Batch, qkv: Tensor, y: Tensor) -> None:
        spec, scratch = self._spec, self._get_scratch(batch)
        sizes = spec.query_rank, spec.head_dim, spec.pooling.input_size if spec.pooling else 0
        latent, key, pooler_inputs, index_inputs = qkv.split_columns(*sizes, qkv.width - sum(sizes))
        self._norm_heads("query_latent_norm", latent)
        queries = self._linear(batch, TableRole.QUERIES, latent, scratch["queries"])
        indices, pooled, grouped, values = None, None, self._cache, scratch["values"]
        if self._selector:
            index_queries = scratch["index_queries"]
            self._linear(batch, TableRole.INDEX_QUERIES, latent, index_queries)
            self._selector.select_groups(batch, index_queries, index_inputs, scratch["index_keys"])
            indices = batch.workspace.carried[SELECTED_INDICES]
        for norm, heads in (("query_norm", queries), ("key_norm", key)):
            self._norm_heads(norm, heads)
            self._rope.apply(batch, heads, spec.head_dim)
        if self._pooler:
            pooled = self._pooler.compute_rows(batch, pooler_inputs, scratch["pooled_keys"])
            grouped = self._pooler.cache
        job = RowAttentionJob(self._params, queries, None, self._cache, grouped, indices, values)
        cached_rows.attend_rows(self._ops, batch, job, key, pooled)
        # The values were rotated with the keys, so this leaves only their distance from the query.
        self._rope.apply(batch, values, spec.head_dim, inverse=True)
        self._linear(batch, TableRole.OUT_GROUPS, values, y)
