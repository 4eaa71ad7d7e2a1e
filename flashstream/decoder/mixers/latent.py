"""Latent attention (arXiv 2405.04434).

Keys and values are never expanded. Each query is projected into the space of the cached latent
vector instead, and each result is projected back.
"""

from flashstream.architecture import LatentAttention
from flashstream.decoder.batch import Batch
from flashstream.decoder.executor import Executor
from flashstream.decoder.mixers import cached_rows
from flashstream.decoder.mixers.base import MixerBlock
from flashstream.kernels.optional_ops import RowAttentionJob, RowAttentionParams
from flashstream.planning.workspace import SELECTED_INDICES
from flashstream.store.buffers import Tensor
from flashstream.store.roles import TableRole

EPSILON = 1e-6  # of the latent vectors' norms, whatever the model's other norms use


class LatentMixer(MixerBlock):
    def __init__(self, executor: Executor, layer: int, spec: LatentAttention) -> None:
        super().__init__(executor, layer, spec)
        self._spec, self._cache = spec, cached_rows.locate_cache(executor, layer, "kv")
        self._rope, indexer = cached_rows.HeadRope(executor.ops, spec.rope), spec.active_indexer
        self._selector = indexer and cached_rows.GroupSelector(executor, layer, indexer, self._rope)
        params = RowAttentionParams(spec.head_count, 1, spec.latent_size, 0, spec.scale)
        if spec.indexer:
            params = params._replace(only_ungrouped=True, group_tokens=1, top_k=spec.index_top_k)
        self._params = params

    def _mix_tokens(self, batch: Batch, qkv: Tensor, y: Tensor) -> None:
        spec, scratch, rotary_dim = self._spec, self._get_scratch(batch), self._spec.rope.rotary_dim
        sizes = spec.query_rank or spec.query_size, spec.cached_size
        projected, cached, index_inputs = qkv.split_columns(*sizes, qkv.width - sum(sizes))
        latent, rope_key = cached.split_columns(spec.latent_size, rotary_dim)
        self._norm_heads("latent_norm", latent, EPSILON)
        self._rope.apply(batch, rope_key, rotary_dim)
        queries = projected
        if spec.query_rank:
            self._norm_heads("query_latent_norm", projected, EPSILON)
            queries = self._linear(batch, TableRole.QUERIES, projected, scratch["queries"])
        if self._selector:
            index_queries = scratch["index_queries"]
            self._linear(batch, TableRole.INDEX_QUERIES, projected, index_queries)
            self._selector.select_groups(batch, index_queries, index_inputs, scratch["index_keys"])
        # All heads' unrotated dimensions come before all their rotated ones.
        widths = spec.head_count * spec.nope_dim, spec.head_count * rotary_dim
        nope, rope = queries.split_columns(*widths)
        self._rope.apply(batch, rope, rotary_dim)
        queries = self._linear(batch, TableRole.LATENT_QUERIES, nope, scratch["latent_queries"])
        indices = batch.workspace.carried[SELECTED_INDICES] if spec.indexer else None
        cache, values = self._cache, scratch["latent_values"]
        job = RowAttentionJob(self._params, queries, rope, cache, cache, indices, values)
        cached_rows.attend_rows(self._ops, batch, job, cached)
        self._linear(batch, TableRole.LATENT_VALUES, values, y)
