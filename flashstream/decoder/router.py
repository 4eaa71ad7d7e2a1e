"""A mixture's router, which selects and weighs each token's experts."""

from collections.abc import Sequence

import numpy as np

from flashstream.architecture import RoutedFfn
from flashstream.decoder.batch import Batch
from flashstream.decoder.executor import Executor
from flashstream.decoder.residual import ResidualBranch
from flashstream.kernels.ops import RouterJob, RouterParams
from flashstream.planning import expert_skipping
from flashstream.planning.expert_skipping import RouterBias, SkipRule
from flashstream.planning.workspace import ROUTES
from flashstream.store.buffers import Routes, Tensor


def _split_routes(data: np.ndarray, routes: Routes, token_count: int) -> list[np.ndarray]:
    fields = (routes.expert_indices, "i8"), (routes.weights, "f4"), (routes.row_indices, "i8")
    shape, start = (token_count, routes.top_k), routes.expert_indices
    return [np.ndarray(shape, dtype, data, address - start) for address, dtype in fields]


class ExpertRouter:
    def __init__(
        self,
        executor: Executor,
        layer: int,
        ffn: RoutedFfn,
        branch: ResidualBranch,
        rule: SkipRule | None,
    ) -> None:
        """With a `rule`, routing favours the experts that are cached."""
        self._executor, self.layer, self.spec, self.skip_rule = executor, layer, ffn.router, rule
        self._vectors = vectors = executor.get_vectors(layer)
        self.ffn_index = executor.model.distinct_ffns.index(ffn)
        self._branch, self._has_norm = branch, "router_norm" in vectors
        self.logit_bias = vectors.get("router_bias")
        self.params = RouterParams(
            scoring=self.spec.scoring,
            normalizes_over_all=self.spec.unnormalized,
            scale=self.spec.scale,
            group_count=self.spec.group_count,
            groups_per_token=self.spec.top_k_groups,
            selection_bias=vectors.get("choice_bias"),
            expert_scales=vectors.get("expert_scales"),
        )

    def _get_bias(self, batch: Batch, logits: Tensor) -> RouterBias | None:
        if simulate_bias := batch.probe.router_biases.get(self.layer):
            return simulate_bias(self._executor.read_tensor(logits))
        if not self.skip_rule or logits.row_count > expert_skipping.MAX_SKIPPING_TOKENS:
            return None
        if min(batch.metadata.positions) < expert_skipping.EXACT_PREFIX_TOKENS:
            return None
        is_cached = self._executor.weights.experts.get_cached_mask(self.layer)
        return self.skip_rule.compute_bias(is_cached[None].repeat(logits.row_count, 0))

    def find_first_rows(self, batches: Sequence[Batch]) -> tuple[Batch, int]:
        """Return the first of a pass's `batches` that is routed, and its number of routed rows."""
        if self.layer + 1 >= self._executor.model.stateful_layer_count:
            return batches[-1], batches[-1].final_row_count
        return batches[0], batches[0].workspace.x.row_count

    def can_run_early(self, batch: Batch) -> bool:
        """Return False if its input needs streamed weights, which arrive only in their order."""
        return batch.all_dense_resident or not self._branch.uses_streamed_weights

    def read_input_early(self, batch: Batch, x: Tensor) -> Tensor:
        """Return `h` for an earlier hidden state `x`, without overwriting any branch's input."""
        return x if self._has_norm else self._branch.read_input_early(batch, x)

    def compute_logits(self, batch: Batch, x: Tensor, h: Tensor, logits: Tensor) -> None:
        """Fill `logits` from the experts' input `h`, or from `x` if the router has its own norm."""
        executor, vectors, workspace = self._executor, self._vectors, batch.workspace
        inputs = executor.norm(vectors, "router_norm", x, workspace.result) if self._has_norm else h
        weights, packed = vectors["router"], workspace.packed
        executor.ops.compute_router_logits(inputs, weights, self.logit_bias, packed, logits)

    def get_fixed_expert_ids(self, batch: Batch, row_count: int) -> Tensor:
        """Return the experts [token, rank] of the last `row_count` tokens, for a hashed router."""
        start = self._executor.model.hashed_layers.index(self.layer) * self.spec.top_k
        rows = batch.workspace.carried[ROUTES].slice_last_rows(row_count)
        return rows.slice_columns(start, self.spec.top_k)

    def create_job(self, batch: Batch, x: Tensor, h: Tensor) -> tuple[RouterJob, RouterBias | None]:
        """Compute the logits. The arguments are as for `compute_logits`."""
        logits = batch.workspace.routed[self.ffn_index].scores.slice_rows(0, x.row_count)
        self.compute_logits(batch, x, h, logits)
        fixed_ids = self.get_fixed_expert_ids(batch, x.row_count) if self.spec.hashed else None
        bias = self._get_bias(batch, logits)
        return RouterJob(logits, self.params, bias.bonuses if bias else None, fixed_ids, h), bias

    def _read_route_bytes(self, routes: Routes) -> np.ndarray:
        """Wait for `routes`, and return its first three arrays, which are consecutive."""
        nbytes = routes.token_indices - routes.expert_indices
        return self._executor.device.read_bytes(routes.expert_indices, nbytes)

    def view_routes(self, routes: Routes, token_count: int) -> list[np.ndarray]:
        """Return host views of the experts, weights and output rows, each [token, rank]."""
        return _split_routes(self._read_route_bytes(routes), routes, token_count)

    def _skip_experts(self, routes: Routes, min_weights: np.ndarray) -> None:
        """Drop the selected experts whose weight is below `min_weights` [token, expert]."""
        data = self._read_route_bytes(routes)
        experts, weights, rows = _split_routes(data, routes, len(min_weights))
        thresholds = np.take_along_axis(min_weights, experts, 1)
        is_skipped = expert_skipping.find_skipped_experts(weights, thresholds)
        experts[is_skipped], weights[is_skipped] = -1, 0
        rows[:] = np.where(is_skipped, rows[:, :1], rows)  # an unwritten row may hold NaN
        self._executor.device.write_array(routes.expert_indices, data)

    def route(self, batch: Batch, x: Tensor, h: Tensor) -> Routes:
        """Return the experts and weights of each token. The arguments are as for `create_job`."""
        job, bias = self.create_job(batch, x, h)
        self._executor.ops.route(job, routes := batch.workspace.routed[self.ffn_index].routes)
        if bias:
            self._skip_experts(routes, bias.min_weights)
        return routes
