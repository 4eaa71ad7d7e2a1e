"""A matrix as the GPU's kernels address it."""

import copy
from typing import Self

import numpy as np

from flashstream.kernels.cpu.device import view_host_bytes
from flashstream.kernels.cpu.matmul.weights import CpuWeights
from flashstream.kernels.cuda.matmul.formats import build_lookup_tables, get_unpack_format
from flashstream.kernels.cuda.runtime.context import CudaContext
from flashstream.kernels.ops import Placement
from flashstream.store.layouts import Matrix, ceil_div, round_up


class CudaWeights:
    """The first `vram_chunk_count` chunks are resident in VRAM. `placement` locates the others.

    A small matrix that is resident in RAM, such as a norm's weights, is copied to VRAM.
    """

    def __init__(self, context: CudaContext, layout: Matrix, placement: Placement) -> None:
        self.layout, self.placement, self.format = layout, placement, get_unpack_format(layout)
        self.lookup_tables = context.upload_constant(build_lookup_tables(layout))
        self.host = CpuWeights(layout, placement)  # for the chunks that are in RAM
        self.parts: tuple[Self, ...] = ()  # if set, the two matrices whose rows alternate
        self.chunk_count = ceil_div(layout.vector_count, layout.vectors_per_chunk)
        chunks = placement.chunk_addresses[: self.chunk_count]
        if not placement.chunk_bytes and not context.memory.contains(chunks[0]):
            chunks = _copy_to_vram(context, chunks + layout.offset, layout.end - layout.offset)
            chunks -= layout.offset
        self.chunk_addresses = chunks  # before `layout.offset` is added
        self.vram_chunk_count = int(context.memory.contains(chunks).cumprod().sum())
        self.address = int(chunks[0]) + layout.offset  # of the first row, if that is in VRAM

    def interleave_with(self, up: Self) -> Self:
        both = copy.copy(up)
        both.host = self.host.interleave_with(up.host)
        both.layout, both.parts = both.host.layout, (self, up)
        return both


def _copy_to_vram(context: CudaContext, addresses: np.ndarray, nbytes: int) -> np.ndarray:
    rows = np.zeros((len(addresses), round_up(nbytes, 16)), np.uint8)
    for row, address in zip(rows, addresses.tolist(), strict=True):
        row[:nbytes] = view_host_bytes(address, nbytes)
    return context.upload_table(rows) + rows.shape[1] * np.arange(len(rows))


def get_address(vector: CudaWeights | None) -> int:
    return vector.address if vector else 0
