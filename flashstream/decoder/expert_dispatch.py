"""Runs a mixture's operators against the expert cache."""

from typing import NamedTuple, cast

from flashstream.decoder.batch import Batch
from flashstream.decoder.executor import Executor
from flashstream.decoder.expert_predictor import ExpertPredictor
from flashstream.decoder.graph import GraphEvent, HostStep
from flashstream.decoder.router import ExpertRouter
from flashstream.kernels.ops import CpuExpertOps, FfnJob, RouterJob
from flashstream.store.buffers import Routes, Tensor


class ResolvedRoutes(NamedTuple):
    routes: Routes
    lookup_event: GraphEvent | None = None  # after it, the host has the routes of a GPU
    early_job: RouterJob | None = None  # the next layer's, if a GPU leaves the lookups to the host


class ExpertDispatcher:
    """One layer's. Its methods run at capture, and only the host steps that they add at replay."""

    def __init__(self, executor: Executor, router: ExpertRouter) -> None:
        self._executor, self._layer, self.router = executor, router.layer, router
        self._selector, self._ops = executor.weights.experts, cast(CpuExpertOps, executor.ops)
        self._table = self._selector.tables[router.layer]
        self.predictor: ExpertPredictor | None = None  # which trains on this layer's routes

    def resolve_experts(
        self, batch: Batch, x: Tensor, h: Tensor, routes: Routes, overlap: HostStep
    ) -> ResolvedRoutes:
        """Look `routes` up in the cache.

        `h` is the experts' input. `overlap` launches work that needs no routed expert. It is called
        once, if possible after the lookup, so that it overlaps the reads.
        """
        if self.predictor:
            self.predictor.update(batch, self._layer, routes, x.row_count)
        if not batch.all_dense_resident:  # streaming its weights could evict a resolved expert
            overlap()
        self._ops.resolve_experts(routes, x.row_count, self._table)
        if batch.all_dense_resident:
            overlap()
        return ResolvedRoutes(routes)

    def matmul_id(self, batch: Batch, job: FfnJob, resolved: ResolvedRoutes) -> None:
        """Fill `job.y`: for cached experts first, and for the others as their reads complete."""
        ops, table = self._ops, self._table
        ops.begin_experts(job)
        ops.matmul_id(job, resolved.routes, table, min(job.y.row_count, len(table.records)))
        if not batch.all_dense_resident:  # the next dense blocks could take the experts' last slot
            self._executor.device.synchronize()
