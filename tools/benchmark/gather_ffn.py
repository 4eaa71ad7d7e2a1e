"""The GPU's FFN on a tenth of its neurons, beside dense ones. All weights are float16, in VRAM."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from itertools import count

import numpy as np
import torch

from flashstream.kernels.cpu.device import CpuDevice
from flashstream.kernels.cpu.runtime.library import KernelLibrary
from flashstream.kernels.cuda.device import CudaDevice
from flashstream.kernels.cuda.ffn.decode import launch_neurons
from flashstream.kernels.cuda.ffn.entries import SlotTable, build_entries
from flashstream.kernels.cuda.ffn.locations import FLOAT_RUN_LENGTH
from flashstream.kernels.cuda.runtime.cuda_driver import CudaDriver
from flashstream.kernels.ops import FfnJob, Placement
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import Matrix, Table
from flashstream.store.roles import TableKey, TableRole
from flashstream.store.vram_buffers import MIN_SCRATCH_BYTES, VramBuffers
from flashstream.systems import machine
from flashstream.utils.activations import Activation
from flashstream.utils.sizes import MIB
from tools.benchmark.processes import BenchmarkError
from tools.benchmark.report import Row

HIDDEN_SIZE, NEURON_COUNT = 4096, 16384  # OPT-6.7B's FFN
SELECTION_COUNT = 10  # disjoint selections, which launches take in turn to miss the GPU's cache
GRAPH_FFN_COUNT = 100
MAX_ERROR = 1e-3
_BUFFERS = VramBuffers(MIB, MIN_SCRATCH_BYTES, spans=MIB, tables=MIB, uploads=0)
_TABLE = Table.from_matrices(
    TableKey(TableRole.FFN, 0),
    {
        "up": Matrix("f16", NEURON_COUNT, HIDDEN_SIZE, 1),
        "down": Matrix("f16", NEURON_COUNT, HIDDEN_SIZE, 1, by_columns=True),
    },
)


def _time_replay(replay: Callable[[], object], synchronize: Callable[[], None]) -> float:
    """Return the microseconds for each FFN in a graph, which excludes Python's launches."""
    durations = []
    for _ in range(5):
        synchronize()
        start_time = time.perf_counter()
        replay()
        synchronize()
        durations.append(time.perf_counter() - start_time)
    return min(durations) / GRAPH_FFN_COUNT * 1e6


def _time_torch_ffn(x: np.ndarray, up: np.ndarray, down: np.ndarray) -> float:
    inputs, rows, columns = (torch.tensor(a).cuda().half().contiguous() for a in (x, up, down.T))

    def run_ffn() -> torch.Tensor:
        return (inputs[None] @ rows.T).relu() @ columns.T

    run_ffn()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(GRAPH_FFN_COUNT):
            run_ffn()
    return _time_replay(graph.replay, torch.cuda.synchronize)


class _GpuFfn:
    def __init__(self, device: CudaDevice, x: np.ndarray, chunks: np.ndarray) -> None:
        self._device, self._context = device, device.context
        self._offsets = sum(_BUFFERS) + _TABLE.chunk_bytes * np.arange(NEURON_COUNT)
        placement = Placement(device.memory.start + self._offsets, chunk_bytes=_TABLE.chunk_bytes)
        device.write_array(int(placement.chunk_addresses[0]), chunks)
        matrices = {k: device.ops.bind_matrix(m, placement) for k, m in _TABLE.matrices.items()}
        addresses = count(device.memory.start, Tensor.get_stride(NEURON_COUNT))
        widths = HIDDEN_SIZE, HIDDEN_SIZE, NEURON_COUNT, NEURON_COUNT, NEURON_COUNT, HIDDEN_SIZE
        tensors = [Tensor(next(addresses), 1, width, Tensor.get_stride(width)) for width in widths]
        self._job = FfnJob(matrices, Activation("relu"), *tensors)
        device.write_array(self._job.x.address, x)

    def time_selections(self, selections: np.ndarray) -> float:
        """Run the FFN on each row of `selections` in turn, ending with the last."""
        context, tables = self._context, []
        for neurons in selections:
            entries = build_entries(self._offsets[neurons], neurons)
            tables.append(
                SlotTable(context.upload_table(entries), len(entries), 0, FLOAT_RUN_LENGTH)
            )
        graph = self._device.create_graph()
        assert graph
        graph.resume_capture()
        for slots in tables * (GRAPH_FFN_COUNT // len(tables)):
            launch_neurons(context, self._job, slots, mask=None, accumulates=False)
        graph.pause_capture()
        graph.add_break()
        return _time_replay(lambda: graph.replay(0), context.stream.synchronize)

    def read_output(self) -> np.ndarray:
        return self._device.read_bytes(self._job.y.address, 4 * HIDDEN_SIZE).view(np.float32)


def measure_gather_ffn() -> Row:
    """Time the kernels alone: the selection's table is already in VRAM."""
    random = np.random.default_rng(0)
    x = random.standard_normal(HIDDEN_SIZE, np.float32)
    values = random.standard_normal((NEURON_COUNT, _TABLE.chunk_bytes // 2), np.float32)
    chunks = (values * HIDDEN_SIZE**-0.5).astype(np.float16)
    up, down = chunks[:, :HIDDEN_SIZE], chunks[:, HIDDEN_SIZE : 2 * HIDDEN_SIZE]
    shape = SELECTION_COUNT, NEURON_COUNT // SELECTION_COUNT
    selections = np.sort(np.resize(random.permutation(NEURON_COUNT), shape))
    directory = machine.get_kernel_directory()
    with ExitStack() as cleanup:
        cpu = CpuDevice(KernelLibrary(directory, set(), print), 1, MIB)
        cleanup.callback(cpu.close)
        driver = cleanup.enter_context(closing(CudaDriver(directory)))
        ffn = _GpuFfn(CudaDevice(driver, sum(_BUFFERS) + _TABLE.nbytes, _BUFFERS, cpu), x, chunks)
        dense_us = ffn.time_selections(np.arange(NEURON_COUNT)[None])
        gather_us = ffn.time_selections(selections)
        expected = np.maximum(up[selections[-1]] @ x, 0) @ down[selections[-1]]
        if not (error := np.abs(ffn.read_output() - expected).max()) < MAX_ERROR:
            raise BenchmarkError(f"the gather FFN differs from NumPy's by {error:.2g}")
    torch_us = _time_torch_ffn(x, up, down)
    return {
        "Gather FFN at 10%, us": gather_us,
        "Dense FFN, us": dense_us,
        "torch's dense FFN, us": torch_us,
        "Ratio to torch's (target 5)": torch_us / gather_us,
        "Ratio to dense": dense_us / gather_us,
    }
