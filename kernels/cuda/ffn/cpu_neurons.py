"""The CPU's part of a dense FFN: neurons in RAM, computed in the workspace's mirror."""

import time
from typing import NamedTuple

import numpy as np

from flashstream.kernels.cpu.device import view_host_bytes
from flashstream.kernels.cpu.matmul.weights import CpuWeights
from flashstream.kernels.cuda.ffn.entries import get_group_ranks
from flashstream.kernels.cuda.runtime.context import CudaContext
from flashstream.kernels.cuda.weights import CudaWeights
from flashstream.kernels.ops import FfnJob, NeuronRange, Placement
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import GROUP, ceil_div, round_up


class _Clocks(NamedTuple):
    seconds: float
    ticks: int
    parallel_ticks: int


class _Selection:
    """A predicted FFN bound to tables of its own, which list only the CPU's neurons."""

    def __init__(self, up: CudaWeights, down: CudaWeights) -> None:
        slot_count = round_up(down.chunk_count, GROUP)
        self._group_size = down.placement.selection_group_size
        self._chunks, self.neurons = np.zeros((2, slot_count), np.int64)
        self._counts = np.zeros(slot_count // self._group_size, np.int64)
        tables = self._chunks, down.placement.scale_addresses, self._counts
        placement = Placement(*tables, selection_group_size=self._group_size)
        *rows, columns = [CpuWeights(m.layout, placement) for m in (*(up.parts or [up]), down)]
        self.matrices = {"up": rows[0].interleave_with(rows[1]) if up.parts else rows[0]}
        self.matrices["down"] = columns

    def list_neurons(self, start: int, end: int, neurons: np.ndarray, chunks: np.ndarray) -> None:
        """Fill slots `start` to `end`, with `neurons` at the front of their groups."""
        size = self._group_size
        low, high, groups = start // size, ceil_div(end, size), neurons // size
        slots, all_slots = groups * size + get_group_ranks(groups), slice(low * size, high * size)
        self._chunks[all_slots], self.neurons[all_slots] = chunks[0], -1
        self._chunks[slots], self.neurons[slots] = chunks, neurons
        self._counts[low:high] = np.bincount(groups - low, minlength=high - low)


class CpuNeurons:
    def __init__(self, context: CudaContext) -> None:
        self._context, self._host = context, context.host
        self._input_event = context.create_event()
        self._selections: dict[CudaWeights, _Selection] = {}
        self._host_job: FfnJob | None = None
        self._job_bytes, self._start_clocks = 0, _Clocks(0, 0, 0)
        self.computed_bytes = 0
        context.reset_callbacks.append(self._discard_job)

    def _discard_job(self) -> None:
        self._host_job = None

    def begin_job(self, job: FfnJob) -> None:
        """Download the input before the GPU's neurons are launched, so as not to wait for them."""
        self._job_bytes = 0
        self._context.start_download(job.x.address, job.x.row_count * job.x.stride)
        self._context.stream.record(self._input_event)

    def _read_clocks(self) -> _Clocks:
        return _Clocks(time.perf_counter(), *self._host.get_ticks())

    def _get_selection(self, job: FfnJob) -> _Selection | None:
        up, down = job.matrices["up"], job.matrices["down"]
        if down.placement.selected_counts is not None and down not in self._selections:
            self._selections[down] = _Selection(up, down)
        return self._selections.get(down)

    def _get_host_job(self, job: FfnJob) -> FfnJob:
        if not self._host_job:
            names = job.matrices.keys() & {"up", "down", "up_bias"}
            matrices = {name: job.matrices[name].host for name in names}
            if selection := self._get_selection(job):
                matrices |= selection.matrices
            tensors = map(self._context.get_mirror_tensor, job[2:])
            self._host_job = host_job = FfnJob(matrices, job.activation, *tensors)
            self._input_event.synchronize()
            view_host_bytes(host_job.y.address, host_job.y.row_count * host_job.y.stride)[:] = 0
            self._start_clocks = self._read_clocks()
            self._host.ops.begin_neurons(host_job)
        return self._host_job

    def submit_neurons(
        self, job: FfnJob, neuron_range: NeuronRange, neurons: np.ndarray, chunks: np.ndarray
    ) -> None:
        """Start computing `neurons`, the last ones of `neuron_range` unless they are predicted."""
        host_job, (start, end, slot_neurons, mask, _) = self._get_host_job(job), neuron_range
        if selection := self._get_selection(job):
            selection.list_neurons(start, end, neurons, chunks)
            slot_neurons = selection.neurons
        else:
            start = int(neurons[0])
        host_mask = self._context.get_mirror_tensor(mask)
        self._host.ops.run_neurons(host_job, NeuronRange(start, end, slot_neurons, host_mask))
        self._host.submit()
        self._job_bytes += len(neurons) * job.matrices["down"].placement.chunk_bytes

    def wait_for_output(self) -> Tensor | None:
        """Return the sum of the job's submitted neurons in the mirror, if there are any."""
        host_job, self._host_job = self._host_job, None
        if not host_job:
            return None
        self._host.synchronize()
        seconds, ticks, parallel_ticks = np.subtract(self._read_clocks(), self._start_clocks)
        if parallel_ticks:  # which exclude the time spent waiting for disk reads
            elapsed_s = float(seconds * parallel_ticks / ticks)
            self._context.rates.add_cpu_sample(self._job_bytes, host_job.x.row_count, elapsed_s)
        self.computed_bytes += self._job_bytes
        return host_job.y
