"""NumPy arrays as the operands of any backend, for the conformance tests."""

from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pytest
from gpu_drivers import open_driver

from flashstream.kernels.cpu.device import CpuDevice
from flashstream.kernels.cpu.runtime.library import OPTIONAL_UNITS, KernelLibrary
from flashstream.kernels.cuda.device import CudaDevice
from flashstream.kernels.ops import Placement
from flashstream.kernels.span_table import SpanRecord, SpanSlot
from flashstream.store import encode
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import SECTOR, Matrix, round_up
from flashstream.store.roles import TableKey, TableRole
from flashstream.store.vram_buffers import MIN_SCRATCH_BYTES, VramBuffers
from flashstream.store.writer import pack_table
from flashstream.systems.machine import get_kernel_directory
from flashstream.utils.sizes import MIB

UNITS = {"rows_f32", "columns_f32", "rows_q8", "kv8", "kv16", *OPTIONAL_UNITS.values()}
PAGE_BYTES = 64 << 10
BUFFERS = VramBuffers(4 * MIB, MIN_SCRATCH_BYTES, spans=MIB, tables=4 * MIB, uploads=MIB)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


class Harness:
    def __init__(self, device):
        self.device, self.ops, self._random = device, device.ops, np.random.default_rng(0)
        self._low, self._high = device.memory.start, device.memory.end
        self._arrays = []  # kernels hold their addresses
        self._span_tables = []
        self.is_gpu = device.memory is not device.host_memory
        self._weights_start = device.host_memory.start + 4 * MIB

    def make_values(self, *shape):
        return self._random.standard_normal(shape, np.float32)

    def allocate(self, nbytes):
        address, self._low = self._low, self._low + round_up(nbytes + 64, 64)
        return address

    def allocate_page(self):
        """Return the address of a KV page or a recurrent state, filled with NaN."""
        self._high -= PAGE_BYTES
        self.device.write_array(self._high, np.full(PAGE_BYTES, 255, np.uint8))
        return self._high

    def upload_array(self, values):
        self.device.write_array(address := self.allocate(values.nbytes), values)
        return address

    def upload(self, values):
        """Return a tensor of `values`, with NaN as its padding."""
        row_count, width = values.shape
        padded = np.full((row_count, Tensor.get_stride(width) // 4), np.nan, np.float32)
        padded[:, :width] = values
        return Tensor(self.upload_array(padded), row_count, width, padded.strides[0])

    def make_output(self, row_count, width):
        return self.upload(np.full((row_count, width), np.nan))

    def read(self, tensor, dtype=np.float32):
        data = self.device.read_bytes(tensor.address, tensor.row_count * tensor.stride)
        return data.view(dtype).reshape(tensor.row_count, -1)[:, : tensor.width].copy()

    def check(self, tensor, expected, tolerance=1e-4):
        np.testing.assert_allclose(self.read(tensor), expected, tolerance, tolerance)

    def retain(self, array):
        """Return the address of `array`, which then stays alive."""
        self._arrays.append(array)
        return array.ctypes.data

    def store_weights(self, data, in_ram=False):
        """Return the address of a copy of `data` in the device's memory, or in the RAM arena."""
        if self.is_gpu and not in_ram:
            address = self._high = (self._high - data.nbytes) // SECTOR * SECTOR
            self.device.write_array(address, data)
            return address
        address = self._weights_start
        self._weights_start += round_up(data.nbytes, SECTOR)
        self.device.host_memory.view(address, data.nbytes)[:] = data.ravel().view(np.uint8)
        return address

    def bind_table(self, is_resident=False, in_ram=False, **matrices):
        """Bind each (layout, weights [output, input]). They share one table's chunks."""
        parts = {}
        for name, (layout, weights) in matrices.items():
            encoder = encode.encode_columns if layout.by_columns else encode.encode_rows
            vectors = encoder(weights, layout)
            parts[name] = layout, vectors[0] if layout.by_columns else vectors
        table, chunks = pack_table(TableKey(TableRole.FFN, 0), parts)
        start = self.store_weights(chunks, in_ram or is_resident)
        addresses = start + table.chunk_bytes * np.arange(table.chunk_count)
        placement = Placement(addresses, chunk_bytes=0 if is_resident else table.chunk_bytes)
        return {name: self.ops.bind_matrix(m, placement) for name, m in table.matrices.items()}

    def bind(self, values, encoding="f32"):
        """Bind a vector, or a small matrix, as a layer's resident vectors are."""
        values = np.atleast_2d(values)
        layout = Matrix(encoding, *values.shape, len(values))
        return self.bind_table(is_resident=True, rows=(layout, values))["rows"]

    def make_block_table(self, page_count):
        """Return one whose pool 1 has pages. Pool 0 has none, so using it would crash."""
        self.retain(table := np.zeros((2, page_count), np.int64))
        table[1] = [self.allocate_page() for _ in range(page_count)]
        return table

    def make_span(self, start_row, row_count, position=0, block_table=None, **state):
        table = (0, 0) if block_table is None else (block_table.ctypes.data, block_table.strides[0])
        record = SpanRecord(row_count, start_row, position, *table, 0, **state)
        self._span_tables.append(np.array([record], np.int64))
        address = self.device.publish_spans(self._span_tables, pool_count=2)[-1]
        # The bounds are loose, as they are in a graph with several spans.
        return SpanSlot(address, 1, row_count + 3)

    def make_recurrent_span(self, rows, source_state, target_state):
        return self.make_span(
            rows[0],
            len(rows),
            scratch_state=self.allocate_page(),
            source_state=source_state,
            target_state=target_state,
            state_rows=self.retain(np.array(rows, np.int64)),
            state_row_count=len(rows),
        )


def load_library():
    return KernelLibrary(get_kernel_directory(), UNITS, print)


@contextmanager
def open_harness(backend, library, seed=0):
    """Without a GPU, "cuda" runs on the simulated one."""
    with ExitStack() as cleanup:
        device = cleanup.enter_context(closing(CpuDevice(library, 2, 16 * MIB)))
        if backend == "cuda":
            pytest.importorskip("triton")
            driver = cleanup.enter_context(closing(open_driver(seed)))
            device = cleanup.enter_context(closing(CudaDevice(driver, 32 * MIB, BUFFERS, device)))
        yield Harness(device)
