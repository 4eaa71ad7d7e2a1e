"""A random dense FFN on the GPU, with its neurons in chosen tiers, and its NumPy reference."""

from contextlib import contextmanager
from functools import cache
from itertools import pairwise

import numpy as np
from ops_harness import UNITS, open_harness
from random_vectors import decode_vectors, make_random_vectors

from flashstream.kernels.cpu.runtime.library import KernelLibrary
from flashstream.kernels.cuda.runtime.driver import DeviceProperties
from flashstream.kernels.ops import FfnJob, NeuronRange, Placement
from flashstream.planning.requirements import StagingLayout
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import GATE, Matrix, round_up
from flashstream.store.roles import TableKey, TableRole
from flashstream.store.writer import pack_table, pad_to_chunks
from flashstream.streaming.staging import StagingBuffer
from flashstream.systems.machine import get_kernel_directory
from flashstream.utils.activations import Activation

LAPTOP = DeviceProperties(86, 20, 99 << 10)
CODEBOOKS = {"q4": tuple(range(-120, 120, 15)), "q2": (-100, -30, 20, 90)}


@cache
def load_column_library():
    return KernelLibrary(get_kernel_directory(), {*UNITS, "columns_q8"}, print)


@contextmanager
def open_gpu(seed=0, properties=None):
    """`properties` select the tiles of a real GPU."""
    with open_harness("cuda", load_column_library(), seed) as harness:
        context = harness.device.context
        if properties and context.properties.is_interpreted:
            context.properties = properties
        yield harness


class Ffn:
    """A random FFN, with a copy of its chunks in VRAM and another in RAM."""

    def __init__(self, harness, down="f16", up=None, gate=None, shape=(512, 256), rows=2):
        self.harness, self.context, random = (
            harness,
            harness.device.context,
            np.random.default_rng(1),
        )
        (self.count, self.width), self.rows = shape, rows
        per_chunk = 1 if gate else rows
        layouts = {GATE: (gate, self.count, self.width, 1)} if gate else {}
        layouts["up"] = up or down, per_chunk * self.count, self.width, per_chunk
        layouts["down"] = down, self.count, self.width, 1, True
        parts, self.weights = {}, {}
        for name, fields in layouts.items():
            layout = Matrix(*fields, levels=CODEBOOKS.get(fields[0], ()))
            vectors, scales = make_random_vectors(name, layout, random)
            parts[name] = layout, vectors
            self.weights[name] = decode_vectors(vectors, scales, layout)
        self.table, chunks = pack_table(TableKey(TableRole.FFN, 0), parts)
        order = random.permutation(self.count)
        order = order[np.argsort(order // 64, stable=True)]  # shuffled within windows
        self.addresses = self._store(chunks[order])[:, order.argsort()]
        side = self.table.side_scales
        self.scale_addresses = self._store(pad_to_chunks(side, scales)) if side else None
        self.bias = 0.3 * random.standard_normal(rows * self.count, np.float32)

    def on_queued(self):
        """Called before the host waits for the output."""

    def _store(self, chunks):
        """Return the address of each chunk in VRAM, and in RAM."""
        starts = [self.harness.store_weights(chunks, in_ram) for in_ram in (False, True)]
        return np.add.outer(starts, chunks.shape[1] * np.arange(len(chunks)))

    def _run(self, x, placement, bounds, neurons=None, mask=None):
        harness, ops, token_count = self.harness, self.harness.ops, len(x)
        matrices = {name: ops.bind_matrix(m, placement) for name, m in self.table.matrices.items()}
        if gate := matrices.pop(GATE, None):
            matrices["up"] = ops.interleave_matrices(gate, matrices["up"])
        matrices["up_bias"] = harness.bind(self.bias)
        widths = self.width, self.rows * self.count, self.count, self.count, self.width
        tensors = [harness.make_output(token_count, width) for width in widths]
        self.job = job = FfnJob(matrices, Activation("relu"), harness.upload(x), *tensors)
        nbytes = token_count * self.count
        mask_tensor = Tensor(harness.allocate(nbytes), token_count, self.count, self.count)
        if mask is not None:
            harness.device.get_host_view(mask_tensor.address, nbytes)[:] = mask.ravel()
        ops.begin_neurons(job)
        for start, end in pairwise([0, *bounds, self.count]):
            ops.run_neurons(job, NeuronRange(start, end, neurons, mask_tensor))
        ops.end_neurons(job)
        self.on_queued()
        return harness.read(job.y)

    def run_dense(self, x, vram_count=None, bounds=(), mask=None):
        in_vram = np.arange(self.count) < (self.count if vram_count is None else vram_count)
        scales = self.scale_addresses
        if scales is not None:
            scales = np.where(in_vram[:: self.table.block_chunks], *scales)
        chunks = np.where(in_vram, *self.addresses)
        placement = Placement(chunks, scales, chunk_bytes=self.table.chunk_bytes)
        return self._run(
            x, placement, bounds, None if mask is None else np.arange(self.count), mask
        )

    def run_predicted(self, x, mask, hot_fraction, bounds=()):
        in_vram = np.random.default_rng(2).random(self.count) < hot_fraction
        layout = StagingLayout(0, self.table.chunk_bytes, round_up(self.count, 32))
        staging, neurons = StagingBuffer(0, layout), np.flatnonzero(mask.any(0))
        slots = staging.compact_neurons(neurons, self.table.scale_chunks)
        staging.addresses[slots] = np.where(in_vram, *self.addresses)[neurons]
        placement = Placement(
            staging.addresses,
            None if self.scale_addresses is None else self.scale_addresses[1],
            staging.selected_counts,
            chunk_bytes=self.table.chunk_bytes,
            selection_group_size=self.table.scale_chunks,
        )
        return self._run(x, placement, bounds, staging.neurons, mask)

    def check(self, actual, x, mask=True, tolerance=3e-2):
        """The default `tolerance`, relative to a token's largest output, allows 8-bit inputs."""
        rows = self.weights["up"]
        if GATE in self.weights:
            rows = np.stack([self.weights[GATE], rows], 1).reshape(-1, self.width)
        gate_up = (x.astype(float) @ rows.T + self.bias).reshape(len(x), self.count, self.rows)
        hidden = np.maximum(gate_up[..., 0], 0) * (gate_up[..., 1] if self.rows == 2 else 1)
        expected = (hidden * mask) @ self.weights["down"]
        scales = np.abs(expected).max(1, keepdims=True)
        np.testing.assert_allclose(actual / scales, expected / scales, 0, tolerance)


def make_mask(token_count, neuron_count, density=0.15):
    return np.random.default_rng(3).random((token_count, neuron_count)) < density
