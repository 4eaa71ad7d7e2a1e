"""The CPU's launches for pointwise operators, matmuls and dense FFNs."""

import math
from collections.abc import Sequence

from flashstream.kernels.cpu.matmul.weights import CpuWeights
from flashstream.kernels.cpu.runtime import abi
from flashstream.kernels.cpu.runtime.abi import float_to_bits
from flashstream.kernels.cpu.runtime.launcher import Launcher, get_address
from flashstream.kernels.cpu.runtime.library import KernelLibrary
from flashstream.kernels.ops import FfnJob, NeuronRange, SelectionJob
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import STRIPE, ceil_div
from flashstream.utils.activations import Activation

EXTRA_TASK_FACTOR = 3  # a matmul has up to this many times `min_task_count` extra tasks


def _split_rows(weights: CpuWeights, start: int, end: int, min_tasks: int) -> tuple[int, int, int]:
    """Return the `task_size`, a matrix's tasks, and the extra tasks that all matrices share."""
    row_count, size = end - start, weights.task_row_multiple
    if block_rows := weights.layout.block_rows:  # a task must stay inside one block
        size = math.gcd(block_rows, start, abi.BLOCK_TASK_ROWS)
        return size, ceil_div(row_count, size), 0
    task_count = ceil_div(row_count, weights.rows_per_task)
    max_count = max(row_count // weights.min_rows_per_task, min_tasks, task_count)
    max_count = min(max_count, ceil_div(row_count, size))
    return size, task_count, min(EXTRA_TASK_FACTOR * min_tasks, max_count - task_count)


def _get_row_tasks(row_count: int, row_list: int) -> tuple[int, int]:
    """Return the task count and the address of the row indices, for one task per row."""
    return (1, row_list + 8) if row_list else (row_count, 0)


class CpuDenseOps(Launcher):
    """A `row_list` or an `expert_list` is 0, or the address of int64s that begin with their count.

    That count multiplies the launch's tasks when the launch begins.
    """

    _library: KernelLibrary

    def embed(self, weights: CpuWeights, row: int, scale: float, y: Tensor) -> None:
        matrix = self._library[weights.unit], weights.address
        self._launch(weights.embed_kernel, 1, (*matrix, row, float_to_bits(scale), y.address))

    def embed_rows(
        self, weights: CpuWeights, rows: Sequence[int], scale: float, outputs: Sequence[Tensor]
    ) -> None:
        for row, y in zip(rows, outputs, strict=True):
            self.embed(weights, row, scale, y)

    def norm(
        self, x: Tensor, weight: CpuWeights, epsilon: float, centred: bool, y: Tensor, size: int = 0
    ) -> None:
        size = size or weight.layout.vector_length
        tensors = x.address, x.stride, y.address, y.stride, size
        weights = weight.get_chunk_address(), weight.layout.vector_length // size
        options = float_to_bits(epsilon), centred, x.width // size
        self._launch("norm", x.row_count, tensors + weights + options)

    def clear(self, y: Tensor) -> None:
        self._launch("clear", y.row_count, (y.address, y.stride, y.width))

    def copy(self, y: Tensor, x: Tensor) -> None:
        self._launch("copy", y.row_count, (y.address, y.stride, x.address, x.stride, y.width))

    def scale(self, y: Tensor, factors: CpuWeights) -> None:
        self.gate(y, Tensor(get_address(factors), 1, factors.layout.vector_length, 0), "plain")

    def add(self, y: Tensor, x: Tensor, scale: float) -> None:
        arguments = y.address, y.stride, x.address, x.stride, y.width, float_to_bits(scale)
        self._launch("add", y.row_count, arguments)

    def add_bias(self, y: Tensor, bias: CpuWeights, start: int = 0) -> None:
        arguments = y.address, y.stride, bias.get_chunk_address() + 4 * start, 0, y.width
        self._launch("add", y.row_count, (*arguments, float_to_bits(1.0)))

    def gate(self, y: Tensor, x: Tensor, kind: str) -> None:
        tensors = y.address, y.stride, x.address, x.stride, y.width
        self._launch("gate", y.row_count, (*tensors, abi.GATES.index(kind), x.width == 1))

    def activate(self, activation: Activation, x: Tensor, y: Tensor, row_list: int = 0) -> None:
        (name, bound), (task_count, rows) = activation, _get_row_tasks(y.row_count, row_list)
        arguments = x.address, x.stride, y.address, y.stride, y.width, rows, float_to_bits(bound)
        self._launch(f"{name}_{x.width // y.width}", task_count, arguments, row_list)

    def _pack_columns(
        self, x: Tensor, weights: CpuWeights, y: Tensor, start: int, end: int, row_list: int = 0
    ) -> None:
        task_count, rows = _get_row_tasks(x.row_count, row_list)
        for index, part in enumerate(weights.parts):
            tensors = x.address, x.stride, y.address + index * y.stride // 2, y.stride
            arguments = self._library[part.unit], *tensors, start, end, x.width, rows
            self._launch(part.pack_kernel, task_count, arguments, row_list)

    def pack_input(self, x: Tensor, weights: CpuWeights, workspace: Tensor) -> Tensor:
        self._pack_columns(x, weights, workspace, 0, x.width)
        return workspace

    def _matmul_rows(
        self,
        weights: CpuWeights,
        packed: Tensor,
        y: Tensor,
        rows: tuple[int, int],
        experts: tuple[int, int, int, int] = (0, 0, 0, 1),
    ) -> None:
        """Multiply by the `rows` (start, end) of one matrix, or of each listed expert.

        `experts` has the expert list, the addresses of `Routes.expert_offsets` and of each output
        row's input row (0 if they are the same), and the expected length of the list.
        """
        expert_list, offsets, input_rows, expected_count = experts
        start, end = rows[0] // len(weights.parts), rows[1] // len(weights.parts)
        for index, part in enumerate(weights.parts):
            size, task_count, extra_count = _split_rows(part, start, end, self._min_task_count)
            task_count += ceil_div(extra_count, expected_count)
            matrix = self._library[part.unit], part.address, start, end, size
            x = packed.address + index * packed.stride // 2, packed.stride
            tensors = *x, y.address + 4 * index, y.stride, y.row_count
            arguments = *matrix, *tensors, expert_list, offsets, input_rows, task_count
            self._launch(part.matmul_kernel, task_count, arguments, expert_list)

    def matmul(self, weights: CpuWeights, packed: Tensor, y: Tensor, start: int, end: int) -> None:
        """For a matrix stored by columns, accumulate the columns `start` up to `end` into `y`."""
        if not weights.layout.by_columns:
            return self._matmul_rows(weights, packed, y, (start, end))
        stripe_count = ceil_div(weights.layout.vector_length, STRIPE)
        task_stripes = ceil_div(stripe_count, self._min_task_count * (1 if y.row_count < 32 else 2))
        matrix = self._library[weights.unit], weights.address, start, end, task_stripes
        tensors = packed.address, packed.stride, y.address, y.stride, y.row_count
        self._launch(weights.matmul_kernel, ceil_div(stripe_count, task_stripes), matrix + tensors)

    def select_neurons(self, job: SelectionJob) -> None:
        scores, gates, parameters, mask = job
        tensors = scores.address, scores.stride, gates.address, gates.stride
        arguments = *tensors, parameters, scores.width, gates.width, mask.ctypes.data
        self._launch("select_neurons", scores.row_count, arguments)
        self._pool.synchronize()

    def begin_neurons(self, job: FfnJob) -> None:
        self.pack_input(job.x, job.matrices["up"], job.packed)

    def run_neurons(self, job: FfnJob, neuron_range: NeuronRange) -> None:
        start, end, neurons, mask, on_activations = neuron_range
        up, down, bias = job.matrices["up"], job.matrices["down"], job.matrices.get("up_bias")
        neuron_rows = up.layout.vectors_per_chunk
        gate_up = job.gate_up.slice_columns(start * neuron_rows, (end - start) * neuron_rows)
        hidden = job.hidden.slice_columns(start, end - start)
        self.matmul(up, job.packed, job.gate_up, start * neuron_rows, end * neuron_rows)
        if bias and (on_activations or neurons is None):
            self.add_bias(gate_up, bias, start * neuron_rows)
            bias = None
        if on_activations:
            self.activate(job.activation, gate_up, hidden)
            on_activations(start, end)
        if neurons is not None:
            slots = job.gate_up.address, gate_up.stride, neuron_rows, start, end
            selection = neurons.ctypes.data, mask.address, mask.stride, get_address(bias)
            self._launch("mask_neurons", gate_up.row_count, slots + selection)
        self.activate(job.activation, gate_up, hidden)
        self._pack_columns(job.hidden, down, job.packed_hidden, start, end)
        self.matmul(down, job.packed_hidden, job.y, start, end)

    def end_neurons(self, job: FfnJob) -> None:
        pass
