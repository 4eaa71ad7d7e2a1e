"""Runs a mixture's experts on a GPU: all from VRAM, or with the host serving the misses."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import cast

import numpy as np

from flashstream.decoder.batch import Batch
from flashstream.decoder.executor import Executor
from flashstream.decoder.expert_dispatch import ExpertDispatcher, ResolvedRoutes
from flashstream.decoder.expert_predictor import ExpertPredictor
from flashstream.decoder.graph import HostStep, PassGraph
from flashstream.decoder.router import ExpertRouter
from flashstream.kernels.gpu_experts import GpuExpertOps
from flashstream.kernels.ops import FfnJob, RouterJob
from flashstream.kernels.prediction_table import PredictedLayer, PredictionTable
from flashstream.store.buffers import Routes, Tensor
from flashstream.store.roles import TableKey, TableRole
from flashstream.streaming.selectors.tiered_experts import MixtureStep, TieredExpertSelector

MAX_CPU_TOKENS = 512  # in a larger batch, downloading the input costs more than the CPU saves
_NEVER_SET = np.zeros(1, np.int64)


class ResidentExpertDispatcher(ExpertDispatcher):
    """Every expert is in VRAM, so the host never sees the routing."""

    def __init__(self, executor: Executor, router: ExpertRouter) -> None:
        super().__init__(executor, router)
        self._gpu = cast(GpuExpertOps, executor.ops)
        self._source = executor.weights.reader.sources[TableKey(TableRole.EXPERTS, router.layer)]
        self._address_table = self._gpu.upload_address_table(self._source.addresses)

    def resolve_experts(
        self, batch: Batch, x: Tensor, h: Tensor, routes: Routes, overlap: HostStep
    ) -> ResolvedRoutes:
        overlap()
        return ResolvedRoutes(routes)

    def matmul_id(self, batch: Batch, job: FfnJob, resolved: ResolvedRoutes) -> None:
        self._gpu.run_experts(job, resolved.routes, self._address_table)
        table, stats = self._source.table, self._executor.weights.prefetcher.stats
        stats.used_bytes += min(job.y.row_count, table.chunk_count) * table.chunk_bytes  # at most


class TieredExpertDispatcher(ExpertDispatcher):
    """The GPU computes the experts in VRAM, while the host looks up the routing and the misses."""

    _selector: TieredExpertSelector

    def __init__(self, executor: Executor, router: ExpertRouter) -> None:
        super().__init__(executor, router)
        self._vram_table = self._selector.vram_tables[router.layer]
        self._predictions = PredictionTable(
            [PredictedLayer(router.spec.top_k, self._vram_table)], 1
        )
        self.next_layer: TieredExpertDispatcher | None = None  # that of the next routed layer

    def _run_router_early(self, batch: Batch, x: Tensor) -> RouterJob | None:
        """Run the router on an earlier layer's hidden state `x`, if that is useful and safe."""
        router, (_, row_count) = self.router, self.router.find_first_rows([batch])
        is_useful = batch.predicts_experts and router.spec.top_k < router.spec.expert_count
        if not (is_useful and row_count and router.can_run_early(batch)):
            return None
        x = x.slice_last_rows(row_count)
        return router.create_job(batch, x, router.read_input_early(batch, x))[0]

    def _predict_experts(self, job: RouterJob) -> None:
        ops = self._selector.gpu.host_ops.predictions
        if job.fixed_expert_ids:
            return ops.predict_fixed_experts(job.fixed_expert_ids, self._vram_table)
        ops.bind_router(self._predictions.estimators[0], job.params)
        ops.predict_experts(self._predictions.create_job(0, 0, job.logits))

    def resolve_experts(
        self, batch: Batch, x: Tensor, h: Tensor, routes: Routes, overlap: HostStep
    ) -> ResolvedRoutes:
        gpu, early_job = self._selector.gpu, None
        if self.next_layer and (job := self.next_layer._run_router_early(batch, x)):
            early_job = gpu.mirror_router_logits(job)
        if x.row_count <= MAX_CPU_TOKENS:
            gpu.mirror_input(h)
        event = batch.graph.record_event()
        overlap()
        return ResolvedRoutes(routes, event, early_job=early_job)

    def _launch_lookups(self, job: FfnJob, routes: Routes, early_job: RouterJob | None) -> None:
        ops, token_count = self._selector.gpu.host_ops, job.x.row_count
        for table in (self._vram_table, self._table):
            ops.resolve_experts(routes, token_count, table)
        if early_job and self.next_layer:
            self.next_layer._predict_experts(early_job)
        ops.predictions.update_estimators(
            self._predictions.estimators[0], routes, token_count, None
        )

    def _create_step(self, batch: Batch, job: FfnJob, resolved: ResolvedRoutes) -> MixtureStep:
        selector, early_job, token_count = self._selector, resolved.early_job, job.x.row_count
        gpu, host_ops = selector.gpu, selector.gpu.host_ops
        host_job, host_routes = gpu.get_host_job(job), gpu.get_host_routes(resolved.routes)
        # A probe reads the experts' outputs from VRAM.
        uses_cpu = token_count <= MAX_CPU_TOKENS and not batch.probe.on_experts

        def launch_split(graph: PassGraph, is_first: bool) -> None:
            if is_first:
                self._launch_lookups(host_job, host_routes, early_job)
            host_ops.split_experts(host_routes, selector.split_tables[self._layer], is_first)
            event = graph.record_event()
            if uses_cpu and is_first:
                host_ops.begin_experts(host_job)
            if uses_cpu:
                host_ops.matmul_id(host_job, host_routes, self._table, 1)
            graph.run_on_host_if(_NEVER_SET, event, lambda: None)  # a replay waits for `event`

        def capture_split(is_first: bool) -> HostStep:
            graph = PassGraph(gpu.host, self._executor.weights.prefetcher.stats)
            return partial(graph.run, partial(launch_split, graph, is_first))

        table = selector.uploaded_addresses.ctypes.data
        run_uploaded = partial(gpu.run_experts, job, resolved.routes, table)
        return MixtureStep(
            layer=self._layer,
            token_count=token_count,
            uses_cpu=uses_cpu,
            predicted_layer=self.next_layer._layer if early_job and self.next_layer else None,
            run_first_split=capture_split(is_first=True),
            run_later_split=capture_split(is_first=False),
            run_uploaded=batch.graph.capture_subgraph(run_uploaded),
        )

    def matmul_id(self, batch: Batch, job: FfnJob, resolved: ResolvedRoutes) -> None:
        selector, graph = self._selector, batch.graph
        selector.gpu.run_experts(job, resolved.routes, selector.get_address_table(self._layer))
        step = self._create_step(batch, job, resolved)
        graph.run_on_host(partial(selector.prepare_step, step))
        graph.run_on_host_if(None, resolved.lookup_event, partial(selector.compute_missing, step))


def create_dispatcher(executor: Executor, router: ExpertRouter) -> ExpertDispatcher:
    if isinstance(executor.weights.experts, TieredExpertSelector):
        return TieredExpertDispatcher(executor, router)
    return (ResidentExpertDispatcher if executor.plan.vram else ExpertDispatcher)(executor, router)


def enable_prediction(
    executor: Executor, dispatchers: Sequence[ExpertDispatcher]
) -> ExpertPredictor | None:
    """Connect the `dispatchers` of a model's main layers, and return any predictor for the CPU."""
    if executor.plan.vram or not dispatchers:
        tiered = (d for d in dispatchers if isinstance(d, TieredExpertDispatcher))
        for earlier, later in pairwise(tiered):
            earlier.next_layer = later
        return None
    predictor = ExpertPredictor(executor, {d.router.layer: d.router for d in dispatchers})
    for dispatcher in dispatchers:
        dispatcher.predictor = predictor
    return predictor
