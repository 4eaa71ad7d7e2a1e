"""Copying dense weights and neurons from RAM into a ring of VRAM slots, on the upload stream."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from flashstream.kernels.cuda.runtime.kernel import get_kernel
from flashstream.kernels.cuda.runtime.stream import Event
from flashstream.store.layouts import SECTOR
from flashstream.store.vram_buffers import UPLOAD_SLOTS

if TYPE_CHECKING:
    from flashstream.kernels.cuda.runtime.context import CudaContext
    from flashstream.kernels.cuda.weights import CudaWeights

MIN_COPY_BYTES = 256 << 10  # on average; a kernel gathers shorter runs with one launch
MAX_FORCED_COPIES = 2  # which cost no more than that launch


class Chunks(NamedTuple):
    addresses: np.ndarray  # in the RAM arena
    chunk_bytes: int  # a multiple of `SECTOR`


class _Slot(NamedTuple):
    address: int
    sources: np.ndarray  # pinned int64, for the gather kernel: a chunk's entry is at its offset
    filled: Event
    released: Event


class UploadRing:
    """The host runs ahead of the GPU, so later slots fill while kernels read an earlier one."""

    def __init__(self, context: "CudaContext") -> None:
        self._context, self._stream = context, context.upload_stream
        self.slot_bytes = len(context.upload_slots) // UPLOAD_SLOTS // SECTOR * SECTOR
        entry_count = self.slot_bytes // SECTOR + 1
        sources = context.allocate_pinned(8 * UPLOAD_SLOTS * entry_count).view(np.int64)
        addresses = [context.upload_slots.start + n * self.slot_bytes for n in range(UPLOAD_SLOTS)]
        self._slots = cycle(
            [
                _Slot(address, row, context.create_event(), context.create_event())
                for address, row in zip(addresses, sources.reshape(UPLOAD_SLOTS, -1), strict=True)
            ]
        )
        self._last_filled: Event | None = None
        # Enough loads in flight to fill the link, in few programs, as they mostly wait for it.
        word_count, self._gather_program_count = (
            (1 << 16, 1) if context.properties.is_interpreted else (4096, 16)
        )
        self._gather_kernel = get_kernel("ffn.gather_kernel:gather_chunks", K=word_count)
        self.uploaded_bytes = 0
        context.upload_barriers.append(self.wait_for_uploads)

    def wait_for_uploads(self) -> None:
        """Wait until no upload reads RAM."""
        if self._last_filled:
            self._last_filled.synchronize()
            self._last_filled = None

    def _launch_gather(self, target: int, sources: np.ndarray, chunk_bytes: int) -> None:
        """Copy a chunk from each address in the pinned `sources` to consecutive ones of VRAM."""
        chunk_sectors = chunk_bytes // SECTOR
        arguments = target, sources.ctypes.data, chunk_sectors, len(sources) * chunk_sectors
        self._stream.launch(self._gather_kernel, [self._gather_program_count], *arguments)

    def load_gather_kernel(self) -> None:
        """Launch it on no chunks, so that a dry run finds it however its chunks are placed."""
        self._launch_gather(0, np.zeros(0, np.int64), SECTOR)

    def _fill_slot(self, slot: _Slot, offset: int, chunks: Chunks) -> None:
        addresses, chunk_bytes = chunks
        target, nbytes = slot.address + offset, len(addresses) * chunk_bytes
        assert offset + nbytes <= self.slot_bytes, f"{nbytes} bytes exceed an upload slot"
        gaps = np.flatnonzero(np.diff(addresses) != chunk_bytes) + 1
        if len(gaps) < max(MAX_FORCED_COPIES, nbytes // MIN_COPY_BYTES):
            for start, end in pairwise([0, *gaps.tolist(), len(addresses)]):
                run_bytes = (end - start) * chunk_bytes
                self._stream.copy(target + start * chunk_bytes, int(addresses[start]), run_bytes)
        else:
            slot.filled.synchronize()  # the slot's last gather may still be reading `sources`
            sources = slot.sources[offset // SECTOR :][: len(addresses)]
            sources[:] = addresses + self._context.host_arena_offset
            self._launch_gather(target, sources, chunk_bytes)
        self.uploaded_bytes += nbytes

    @contextmanager
    def upload_chunks(self, *parts: Chunks) -> Iterator[list[int]]:
        """Upload `parts` to one slot, for the kernels that the `with` block launches.

        Yield the VRAM address of each part, whose chunks are consecutive there.
        """
        slot, offset, addresses = next(self._slots), 0, []
        self._stream.wait(slot.released)
        for part in parts:
            addresses.append(slot.address + offset)
            if len(part.addresses):
                self._fill_slot(slot, offset, part)
            offset += len(part.addresses) * part.chunk_bytes
        self._stream.record(slot.filled)
        self._last_filled = slot.filled
        self._context.stream.wait(slot.filled)
        try:
            yield addresses
        finally:
            self._context.stream.record(slot.released)

    def stream_chunks(
        self, weights: "CudaWeights", start_chunk: int, end_chunk: int
    ) -> Iterator[tuple[int, int, int]]:
        """Yield (VRAM address, start, end) for ranges of chunks, `placement.chunk_bytes` apart.

        Each range is valid for the kernels that are launched before the next one is requested.
        """
        chunk_bytes = weights.placement.chunk_bytes
        for start in range(start_chunk, end_chunk, step := self.slot_bytes // chunk_bytes):
            end = min(start + step, end_chunk)
            with self.upload_chunks(
                Chunks(weights.chunk_addresses[start:end], chunk_bytes)
            ) as slot:
                yield slot[0], start, end
