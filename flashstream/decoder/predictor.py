"""Predicting the neurons that each token will use.

A ReLU predictor is audited: its scores are compared with the true gates of a few neurons. Recall
falls as that error grows relative to the threshold's margin. So where a token's mean squared error
exceeds MAX_ERROR_RATIO, its margin is multiplied by the excess, and a useless predictor selects
every neuron. The audit keeps no state, so earlier requests and drafts do not affect a selection.
"""

import numpy as np

from flashstream.architecture import DenseFfn
from flashstream.decoder.batch import Batch
from flashstream.decoder.executor import Executor
from flashstream.kernels.ops import SelectionJob
from flashstream.planning.neuron_selection import PredictorSpec
from flashstream.planning.workspace import FfnTensors
from flashstream.store.buffers import Tensor
from flashstream.store.roles import TableRole

MAX_ERROR_RATIO = 2  # of a token's mean squared error to the calibrated one
_NO_GATES = Tensor(0, 0, 0, 0)


def _pack_selection_parameters(spec: PredictorSpec) -> np.ndarray:
    """Return the vectors that `SelectionJob.parameters` points to."""
    statistics, cutoffs = spec.statistics, spec.cutoffs
    if not spec.audit_table:
        return np.concatenate([cutoffs, np.zeros_like(cutoffs)], dtype=np.float32)
    audited_count = spec.audit_table.matrices["rows"].vector_count
    mean_errors = (statistics.activation_thresholds - statistics.base)[:audited_count]
    error_weights = (MAX_ERROR_RATIO * audited_count) ** -0.5 / statistics.slope[:audited_count]
    vectors = [cutoffs, statistics.base - cutoffs, mean_errors, error_weights]
    return np.concatenate(vectors, dtype=np.float32)


class Predictor:
    def __init__(self, executor: Executor, layer: int, ffn: DenseFfn, spec: PredictorSpec) -> None:
        self._executor, self._ffn = executor, ffn
        self._stages = [executor.weights[table.key] for table in spec.stages]
        bias = executor.find_table(TableRole.PREDICTOR_BIAS, layer)
        self._bias = bias and bias.matrices["rows"]
        self._scored_neurons, self._cutoffs = spec.statistics.scored_neurons, spec.cutoffs
        audit = spec.audit_table
        self._audit_gates = audit and executor.weights[audit.key].matrices["rows"]
        self._parameters = _pack_selection_parameters(spec)
        self._parameters_address = self._parameters.ctypes.data

    def __call__(
        self, batch: Batch, x: Tensor, tensors: FfnTensors, mask: np.ndarray, audit: bool = True
    ) -> None:
        """Fill `mask` [token, neuron] from the FFN's input `x`. Each row depends only on its token.

        A prediction that only prefetches needs no `audit`.
        """
        executor, gates = self._executor, _NO_GATES
        if audit and self._audit_gates:
            gates = executor.project(batch, self._audit_gates, x, tensors.hidden)
        for stage in self._stages[:-1]:
            x = executor.linear(batch, stage, x, batch.workspace.result)
        scores = executor.linear(batch, self._stages[-1], x, tensors.gate_up, self._bias)
        if self._ffn.has_exact_zeros:
            executor.ops.select_neurons(SelectionJob(scores, gates, self._parameters_address, mask))
            return
        # No activation is exactly zero, so neurons are ranked by magnitude.
        magnitudes = tensors.hidden.slice_rows(0, x.row_count).slice_columns(0, len(self._cutoffs))
        executor.ops.activate(self._ffn.bounded_activation, scores, magnitudes)
        values = executor.read_tensor(magnitudes)
        mask[:] = True
        mask[:, self._scored_neurons] = np.abs(values, out=values) > self._cutoffs
