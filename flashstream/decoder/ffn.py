"""A dense FFN, with all its neurons or with only those that a predictor selects."""

import numpy as np

from flashstream.architecture import DenseFfn, RoutedFfn
from flashstream.decoder.batch import Batch
from flashstream.decoder.executor import Executor
from flashstream.decoder.predictor import Predictor
from flashstream.decoder.residual import create_branch
from flashstream.kernels.ops import FfnJob, NeuronRange
from flashstream.planning.neuron_selection import PredictorSpec
from flashstream.planning.workspace import FfnTensors
from flashstream.store.buffers import Tensor
from flashstream.store.roles import TableRole


class FfnBlock:
    """Calling it adds the FFN's output to the hidden state `x`."""

    def __init__(self, executor: Executor, layer: int, spec: DenseFfn | RoutedFfn) -> None:
        self._executor, self._layer, self._vectors = executor, layer, executor.get_vectors(layer)
        self._ffn_index = executor.model.distinct_ffns.index(spec)
        role = TableRole.EXPERTS if isinstance(spec, RoutedFfn) else TableRole.FFN
        self._table = executor.get_table(role, layer)
        self._matrices = self._vectors | self._table.matrices
        self._spec = spec.expert if isinstance(spec, RoutedFfn) else spec
        self.activation = self._spec.bounded_activation
        self._branch = create_branch(executor, layer, "ffn_norm")

    def _create_job(
        self, batch: Batch, h: Tensor, top_k: int, tensors: FfnTensors, packed_hidden: Tensor
    ) -> FfnJob:
        """Return a job for the input `h`, with `top_k` output rows for each of its rows."""
        buffers = tensors.gate_up, tensors.hidden, batch.workspace.result
        gate_up, hidden, y = [buffer.slice_rows(0, top_k * h.row_count) for buffer in buffers]
        packed = batch.workspace.packed
        return FfnJob(self._matrices, self.activation, h, packed, gate_up, hidden, packed_hidden, y)

    @property
    def needs_host_selection(self) -> bool:
        """Whether the host selects its weights in every pass, so that it cannot be captured."""
        return False

    def prefetch_weights(self, batch: Batch, x: Tensor) -> None:
        """Queue predicted weights, from the hidden state `x` before the previous layer's FFN."""

    def __call__(self, batch: Batch, x: Tensor) -> None:
        raise NotImplementedError


class FullFfn(FfnBlock):
    """Computes every neuron."""

    @property
    def needs_host_selection(self) -> bool:
        """With a GPU, the host divides any neurons in RAM between the CPU and uploads."""
        plan = self._executor.plan
        return bool(plan.vram) and self._table.table.key in plan.ram.blocks

    def _begin_job(
        self, batch: Batch, x: Tensor, predictor: Predictor | None
    ) -> tuple[FfnJob, np.ndarray | None]:
        """Return the started job, and the mask [token, neuron] of any `predictor`."""
        executor, tensors = self._executor, batch.workspace.dense[self._ffn_index]
        h, mask = self._branch.read_input(batch, x), None
        if predictor:
            nbytes = x.row_count * tensors.mask.stride
            view = executor.device.get_host_view(tensors.mask.address, nbytes)
            predictor(batch, h, tensors.ffn, mask := view.view(np.bool_).reshape(x.row_count, -1))
        if on_input := batch.probe.on_input:
            on_input(self._layer, executor.read_tensor(h), mask)
        job = self._create_job(batch, h, 1, tensors.ffn, tensors.packed_hidden)
        executor.ops.begin_neurons(job)
        return job, mask

    def _end_job(self, batch: Batch, job: FfnJob, x: Tensor) -> None:
        self._executor.ops.end_neurons(job)
        if bias := self._vectors.get("down_bias"):
            self._executor.ops.add_bias(job.y, bias)
        self._branch.add_output(batch, x, job.y)

    def __call__(self, batch: Batch, x: Tensor) -> None:
        executor, probe, predictor = self._executor, batch.probe, None
        if spec := probe.predictors.get(self._layer):
            predictor = Predictor(executor, self._layer, self._spec, spec)
        job, mask = self._begin_job(batch, x, predictor)
        neurons = None if mask is None else np.arange(self._spec.neuron_count)

        def report_neurons(start: int, end: int) -> None:
            assert probe.on_neurons
            probe.on_neurons(self._layer, start, executor.read_tensor(job.hidden)[:, start:end])

        mask_tensor = batch.workspace.dense[self._ffn_index].mask
        callback = report_neurons if probe.on_neurons else None
        for start, end in executor.weights.stream_chunk_ranges(self._table):
            executor.ops.run_neurons(job, NeuronRange(start, end, neurons, mask_tensor, callback))
        self._end_job(batch, job, x)
        if mask is not None:
            executor.device.synchronize()  # the kernels read `neurons`


class SparseFfn(FullFfn):
    """Reads and computes only the neurons that its predictor selects."""

    def __init__(
        self, executor: Executor, layer: int, spec: DenseFfn, predictor: PredictorSpec
    ) -> None:
        super().__init__(executor, layer, spec)
        self._predictor = Predictor(executor, layer, spec, predictor)
        self._selector = executor.weights.neurons[self._table.table.key]

    @property
    def needs_host_selection(self) -> bool:
        return True

    def prefetch_weights(self, batch: Batch, x: Tensor) -> None:
        if self._selector.should_prefetch(x.row_count):
            mask = np.empty((x.row_count, self._spec.neuron_count), np.bool_)
            tensors = batch.workspace.dense[self._ffn_index].ffn
            self._predictor(batch, self._branch.read_input(batch, x), tensors, mask, audit=False)
            self._selector.prefetch_neurons(mask)

    def __call__(self, batch: Batch, x: Tensor) -> None:
        job, mask = self._begin_job(batch, x, self._predictor)
        assert mask is not None
        selection = self._selector.staging.neurons, batch.workspace.dense[self._ffn_index].mask
        for start, end in self._selector.stream_neurons(mask):
            self._executor.ops.run_neurons(job, NeuronRange(start, end, *selection))
            self._executor.device.submit()
        self._end_job(batch, job, x)
