"""The CPU's operators for a mixture of experts, as kernel launches."""

import copy
from typing import Self

from flashstream.kernels.cpu.dense_ops import CpuDenseOps
from flashstream.kernels.cpu.matmul.weights import CpuWeights
from flashstream.kernels.cpu.runtime.abi import SCORINGS, float_to_bits
from flashstream.kernels.cpu.runtime.launcher import get_address, locate
from flashstream.kernels.expert_split import SplitTable
from flashstream.kernels.expert_table import ExpertCacheTable
from flashstream.kernels.ops import FfnJob, RouterJob, RouterParams
from flashstream.store.buffers import Routes, Tensor
from flashstream.store.layouts import GROUP, LANES, ceil_div, round_up

# The least work that repays a task, when its data is in the caches of other cores or in RAM.
MIN_TASK_COLUMNS, MIN_TASK_EXPERTS = 256, 64


def pack_router_params(params: RouterParams) -> list[int]:
    scoring, normalizes_over_all, scale, group_count, groups_per_token, *vectors = params
    fields = SCORINGS.index(scoring), normalizes_over_all, float_to_bits(scale)
    return [*fields, group_count, groups_per_token, *map(get_address, vectors)]


class CpuMoeOps(CpuDenseOps):
    def compute_router_logits(
        self, h: Tensor, weights: CpuWeights, bias: CpuWeights | None, packed: Tensor, y: Tensor
    ) -> None:
        is_packed = not (weights.layout.descriptor.has_integer_levels or h.width % GROUP)
        self.matmul(weights, h if is_packed else self.pack_input(h, weights, packed), y, 0, y.width)
        if bias:
            self.add_bias(y, bias)

    def route(self, job: RouterJob, routes: Routes) -> None:
        logits, params, bonuses, fixed_expert_ids, _ = job
        router = *locate(logits), logits.width, self._intern(params, pack_router_params)
        bias = (0, 0) if bonuses is None else (bonuses.ctypes.data, bonuses.strides[0])
        inputs = router + bias + locate(fixed_expert_ids)
        outputs = routes.top_k, routes.expert_indices, routes.weights
        self._launch("select_experts", logits.row_count, inputs + outputs)
        self._launch("group_by_expert", 1, (*routes, job.logits.row_count, job.logits.width))

    def resolve_experts(self, routes: Routes, token_count: int, table: ExpertCacheTable) -> None:
        uses = routes.expert_indices, token_count, routes.top_k
        task_count = min(ceil_div(len(table.records), MIN_TASK_EXPERTS), self._min_task_count)
        self._launch("update_scores", task_count, (*uses, table.address, task_count))
        self._launch("resolve_experts", 1, (*uses, routes.active_experts, table.address))

    begin_experts = CpuDenseOps.begin_neurons

    def list_ready_experts(self, routes: Routes, table: ExpertCacheTable) -> None:
        """List in `routes` the experts whose up or down matrix is newly loaded."""
        self._launch("list_ready_experts", 1, (*routes, table.address))

    def _run_listed_experts(self, job: FfnJob, routes: Routes, expected_count: int) -> None:
        def launch_matmul(
            name: str, packed: Tensor, y: Tensor, experts: int, input_rows: int
        ) -> None:
            expert_list = experts, routes.expert_offsets, input_rows, expected_count
            self._matmul_rows(job.matrices[name], packed, y, (0, y.width), expert_list)
            if bias := job.matrices.get(f"{name}_bias"):
                arguments = y.address, y.stride, bias.address, experts + 8, routes.expert_offsets
                self._launch("add_expert_biases", 1, arguments, experts)

        hidden, down = job.hidden, job.matrices["down"]
        launch_matmul("up", job.packed, job.gate_up, routes.up_experts, routes.token_indices)
        self.activate(job.activation, job.gate_up, hidden, routes.up_rows)
        self._pack_columns(hidden, down, job.packed_hidden, 0, hidden.width, routes.up_rows)
        launch_matmul("down", job.packed_hidden, job.y, routes.down_experts, 0)

    def matmul_id(
        self, job: FfnJob, routes: Routes, table: ExpertCacheTable, expected_count: int
    ) -> None:
        self.list_ready_experts(routes, table)
        self._run_listed_experts(job, routes, expected_count)
        if table.cache["demands_on_lookup"]:
            start = self._pool.record_event()
            self.list_ready_experts(routes, table)
            self._pool.repeat_launches(1, table.cache["is_waiting"])
            self._run_listed_experts(job, routes, 1)
            launch_count = self._pool.record_event() - start
            self._pool.repeat_launches(launch_count, table.cache["has_pending_experts"])
        self._pool.submit()

    def split_experts(self, routes: Routes, table: SplitTable, is_first: bool) -> None:
        arguments = routes.expert_offsets, routes.active_experts, is_first
        self._launch("split_experts", 1, arguments + table)

    def subdivide_tasks(self, factor: int) -> Self:
        """Return these operators with `factor` times as many tasks in a small launch."""
        ops = copy.copy(self)
        ops._min_task_count *= factor
        return ops

    def combine(self, y: Tensor, outputs: Tensor, routes: Routes, scale: float) -> None:
        columns = ceil_div(y.width * y.row_count, self._min_task_count)
        columns = round_up(max(columns, MIN_TASK_COLUMNS), LANES)
        tensors = y.address, outputs.address, y.stride, y.width, columns
        mixture = routes.top_k, routes.row_indices, routes.weights, float_to_bits(scale)
        self._launch("combine_experts", y.row_count * ceil_div(y.width, columns), tensors + mixture)
