"""Predicts the experts of the next mixture layers, so that they are read before they are needed.

Before each mixture layer's mixer, the routers of that layer and of the next few run on the hidden
state. In decoding, only the farthest scores all its experts, and the nearer ones refine the
candidates that it found. All of it is kernel launches, which a graph replays.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import cast

import numpy as np

from flashstream.decoder.batch import Batch
from flashstream.decoder.executor import Executor
from flashstream.decoder.router import ExpertRouter
from flashstream.decoder.router_copies import RouterCopies
from flashstream.kernels.ops import CpuExpertOps
from flashstream.kernels.prediction_table import PredictedLayer, PredictionJob, PredictionTable
from flashstream.planning.expert_prediction import (
    DECODE_DEPTH_COUNT,
    MAX_PREDICTED_TOKENS,
    MAX_SHORT_BATCH_TOKENS,
    SHORT_BATCH_DEPTH_COUNT,
    get_predicted_routers,
)
from flashstream.store.buffers import Routes, Tensor


class ExpertPredictor:
    """The predictor for experts that are cached in RAM. `routers` has each mixture layer's."""

    def __init__(self, executor: Executor, routers: Mapping[int, ExpertRouter]) -> None:
        self._executor, self._ops = executor, cast(CpuExpertOps, executor.ops).predictions
        self._cache_tables = tables = executor.weights.experts.tables
        self._hashed_routers = [router for router in routers.values() if router.spec.hashed]
        self._indices = {layer: i for i, layer in enumerate(get_predicted_routers(executor.model))}
        self._routers = [routers[layer] for layer in self._indices]
        layers = [PredictedLayer(r.spec.top_k, tables[r.layer]) for r in self._routers]
        self.table = PredictionTable(layers, DECODE_DEPTH_COUNT)
        width = max((router.spec.expert_count for router in self._routers), default=0)
        self._buffer = buffer = np.zeros((MAX_PREDICTED_TOKENS, Tensor.get_stride(width)), np.uint8)
        self._logits = Tensor(buffer.ctypes.data, len(buffer), width, buffer.strides[0])
        for router, estimators in zip(self._routers, self.table.estimators, strict=True):
            self._ops.bind_router(estimators, router.params, router.logit_bias)
        self._copies = self._copy_routers() if executor.plan.copies_routers else None

    def _copy_routers(self) -> RouterCopies:
        copies = RouterCopies(self._executor, [*self._indices])
        for index, estimators in enumerate(self.table.estimators):
            estimators["levels"] = copies.levels[index].ctypes.data
            estimators["column_scales"] = copies.column_scales[index].ctypes.data
        return copies

    def _create_job(self, index: int, depths: range, token_count: int) -> PredictionJob:
        logits = self._logits.slice_rows(0, len(depths) * token_count)
        return self.table.create_job(index + depths.start, depths.start, logits, len(depths))

    def _run_job(self, batch: Batch, x: Tensor, index: int, job: PredictionJob) -> None:
        """Predict from `x` the layers of `job`, of which the first has `index`."""
        routers = self._routers[index : index + job.layer_count]
        if self._copies:
            self._ops.compute_early_logits(job, x, self._executor.model.norm.epsilon)
        elif all(router.can_run_early(batch) for router in routers):
            for offset, router in enumerate(routers):
                logits = job.logits.slice_rows(offset * x.row_count, x.row_count)
                h = router.read_input_early(batch, x)
                router.compute_logits(
                    batch, x, h, logits.slice_columns(0, router.spec.expert_count)
                )
        else:
            return
        self._ops.predict_experts(job)

    def _get_depths(self, index: int, token_count: int) -> range:
        depth_count = SHORT_BATCH_DEPTH_COUNT if token_count <= MAX_SHORT_BATCH_TOKENS else 1
        if token_count == 1 and self._copies:  # without them, each depth runs a whole router
            depth_count = DECODE_DEPTH_COUNT
        return range(min(depth_count, len(self._routers) - index))

    def predict(self, batches: Sequence[Batch], layer: int) -> None:
        """Predict from the state of a pass's `batches` before the mixer of `layer`."""
        if not batches[0].predicts_experts:
            return
        for router in self._hashed_routers if layer == 0 else ():
            batch, row_count = router.find_first_rows(batches)
            expert_ids = router.get_fixed_expert_ids(batch, row_count)
            self._ops.predict_fixed_experts(expert_ids, self._cache_tables[router.layer])
        if (index := self._indices.get(layer)) is None:
            return
        token_count = sum(batch.workspace.x.row_count for batch in batches)
        for (batch, row_count), group in groupby(
            self._get_depths(index, token_count),
            lambda depth: self._routers[index + depth].find_first_rows(batches),
        ):
            x = batch.workspace.x.slice_last_rows(min(row_count, MAX_PREDICTED_TOKENS))
            depths = [*group]
            job = self._create_job(index, range(depths[0], depths[-1] + 1), x.row_count)
            if token_count == 1 and self._copies and index:
                job = job._replace(refined_count=min(len(depths), DECODE_DEPTH_COUNT - 1))
            self._run_job(batch, x, index + depths[0], job)

    @property
    def can_predict_next_token(self) -> bool:
        """Whether any estimator is trained on embeddings."""
        return 0 in self._indices

    def predict_next_token(self, batch: Batch, x: Tensor, probability_address: int) -> None:
        """Predict the next pass's first layers from `x`, the embedding of one draft token.

        The float32 at `probability_address` is the probability that the token is right. Of the
        workspace, only `packed`, `result` and the tensors of residual streams are overwritten.
        """
        if self.can_predict_next_token:
            job = self._create_job(0, self._get_depths(0, token_count=1), 1)
            job = job._replace(is_speculative=True, weights=probability_address)
            self._run_job(batch, x, 0, job)

    def update(self, batch: Batch, layer: int, routes: Routes, token_count: int) -> None:
        """Train on the `routes` of `layer`, while its logits are still in the workspace."""
        if batch.predicts_experts and (index := self._indices.get(layer)) is not None:
            logits = batch.workspace.routed[self._routers[index].ffn_index].scores
            self._ops.update_estimators(self.table.estimators[index], routes, token_count, logits)
