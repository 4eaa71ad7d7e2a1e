"""The CPU's operators for predicting experts, as kernel launches."""

import numpy as np

from flashstream.kernels.cpu.moe.ops import pack_router_params
from flashstream.kernels.cpu.runtime.abi import float_to_bits
from flashstream.kernels.cpu.runtime.launcher import Launcher, get_address, locate
from flashstream.kernels.expert_table import ExpertCacheTable
from flashstream.kernels.ops import RouterParams
from flashstream.kernels.optional_ops import Handle
from flashstream.kernels.prediction_table import TASK_EXPERTS, PredictionJob
from flashstream.store.buffers import Routes, Tensor
from flashstream.store.layouts import ceil_div


def _locate_job(job: PredictionJob) -> tuple[int, ...]:
    return job.estimators, job.estimator_stride, job.token_count, *locate(job.logits)


class CpuPredictionOps(Launcher):
    def bind_router(
        self, estimators: np.ndarray, params: RouterParams, logit_bias: Handle = None
    ) -> None:
        estimators["router_params"] = self._intern(params, pack_router_params)
        estimators["logit_bias"] = get_address(logit_bias)

    def compute_early_logits(self, job: PredictionJob, x: Tensor, epsilon: float) -> None:
        refined, full = (ceil_div(n, TASK_EXPERTS) for n in (job.max_candidates, job.logits.width))
        task_count = job.refined_count * refined + (job.layer_count - job.refined_count) * full
        inputs = job.refined_count, refined, full, *locate(x), x.width, float_to_bits(epsilon)
        self._launch(
            "compute_early_logits", task_count * job.token_count, _locate_job(job) + inputs
        )

    def predict_experts(self, job: PredictionJob) -> None:
        rows, options = _locate_job(job), (job.refined_count, job.is_speculative)
        self._launch("estimate_probabilities", job.logits.row_count, rows + options)
        self._launch("publish_probabilities", job.layer_count, (*rows, job.weights))

    def predict_fixed_experts(self, expert_ids: Tensor, table: ExpertCacheTable) -> None:
        shape = expert_ids.row_count, expert_ids.width, len(table.records)
        self._launch("publish_fixed_experts", 1, (*locate(expert_ids), *shape, table.address))

    def update_estimators(
        self, estimators: np.ndarray, routes: Routes, token_count: int, logits: Tensor | None
    ) -> None:
        last_logits = logits.slice_rows(token_count - 1, 1).address if logits else 0
        last_experts = routes.expert_indices + 8 * routes.top_k * (token_count - 1)
        arguments = estimators.ctypes.data, last_logits, last_experts
        self._launch("update_estimators", len(estimators), arguments)
