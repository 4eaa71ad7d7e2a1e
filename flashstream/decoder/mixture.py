"""A mixture of experts: x += shared(h) + sum(weight * expert(h) over the top k), h = norm(x)."""

from functools import partial

import numpy as np

from flashstream.architecture import RoutedFfn
from flashstream.decoder.batch import Batch
from flashstream.decoder.executor import Executor
from flashstream.decoder.ffn import FfnBlock
from flashstream.decoder.gpu_expert_dispatch import create_dispatcher
from flashstream.decoder.router import ExpertRouter
from flashstream.planning.expert_skipping import SkipRule
from flashstream.store.buffers import Routes, Tensor
from flashstream.store.roles import TableRole


class MixtureFfn(FfnBlock):
    def __init__(
        self, executor: Executor, layer: int, spec: RoutedFfn, rule: SkipRule | None
    ) -> None:
        super().__init__(executor, layer, spec)
        self.router = ExpertRouter(executor, layer, spec, self._branch, rule)
        self.dispatcher = create_dispatcher(executor, self.router)
        roles = (TableRole.SHARED_UP, TableRole.SHARED_DOWN) if spec.shared else ()
        self._shared_tables = [executor.get_table(role, layer) for role in roles]

    @property
    def needs_host_selection(self) -> bool:
        return bool(self.router.skip_rule)

    def __call__(self, batch: Batch, x: Tensor) -> None:
        h = self._branch.read_input(batch, x)
        routes = self.router.route(batch, x, h)
        add_shared_expert = partial(self._add_shared_expert, batch, x, h)
        resolved = self.dispatcher.resolve_experts(batch, x, h, routes, overlap=add_shared_expert)
        tensors = batch.workspace.routed[self._ffn_index]
        job = self._create_job(batch, h, routes.top_k, tensors.experts, tensors.packed_hidden)
        self.dispatcher.matmul_id(batch, job, resolved)
        self._report_experts(batch, x, job.y, routes)
        self._combine(batch, x, job.y, routes)

    def _add_shared_expert(self, batch: Batch, x: Tensor, h: Tensor) -> None:
        """Add any shared expert to `x` if the branch is additive, or keep it for `_combine`."""
        if not self._shared_tables:
            return
        executor, vectors, (up, down) = self._executor, self._vectors, self._shared_tables
        workspace, tensors = batch.workspace, batch.workspace.routed[self._ffn_index]
        y = workspace.result if self._branch.is_additive else workspace.shared_result
        if "shared_norm" in vectors:
            h = executor.norm(vectors, "shared_norm", x, y)
        gate_up = executor.linear(batch, up, h, tensors.shared.gate_up)
        hidden = tensors.shared.hidden.slice_rows(0, x.row_count)
        executor.ops.activate(self.activation, gate_up, hidden)
        y = executor.linear(batch, down, hidden, y)
        if gate := vectors.get("shared_gate"):
            executor.ops.gate(y, executor.project(batch, gate, h, tensors.scores), "sigmoid")
        if norm := vectors.get("shared_norm_after"):
            executor.norm_output(norm, y)
        if self._branch.is_additive:
            executor.ops.add(x, y, executor.model.residual_scale)

    def _combine(self, batch: Batch, x: Tensor, outputs: Tensor, routes: Routes) -> None:
        """Add the weighted sum of the experts' `outputs` to `x`."""
        executor = self._executor
        if self._branch.is_additive:
            return executor.ops.combine(x, outputs, routes, executor.model.residual_scale)
        executor.ops.clear(total := batch.workspace.normed.slice_rows(0, x.row_count))
        executor.ops.combine(total, outputs, routes, 1.0)
        if norm := self._vectors.get("experts_norm_after"):
            executor.norm_output(norm, total)
        if self._shared_tables:
            executor.ops.add(total, batch.workspace.shared_result, 1.0)
        self._branch.add_output(batch, x, total)

    def _report_experts(self, batch: Batch, x: Tensor, outputs: Tensor, routes: Routes) -> None:
        if on_experts := batch.probe.on_experts:
            output_norms = np.linalg.norm(self._executor.read_tensor(outputs), axis=1)
            state_norms = np.linalg.norm(self._executor.read_tensor(x), axis=1)
            experts, weights, rows = self.router.view_routes(routes, x.row_count)
            on_experts(self._layer, experts, weights, output_norms[rows] / state_norms[:, None])
