"""What all of a GPU's operators share: its streams, its buffers, and the CPU that assists it."""

from collections.abc import Callable
from itertools import accumulate, cycle, pairwise, starmap
from typing import Any

import numpy as np

from flashstream.errors import FlashStreamError
from flashstream.kernels.cpu.device import CpuDevice, view_host_bytes
from flashstream.kernels.cuda.rates import OffloadRates
from flashstream.kernels.cuda.runtime.driver import Driver
from flashstream.kernels.cuda.runtime.stream import Event, Stream
from flashstream.kernels.cuda.uploads import UploadRing
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import PAGE, round_up
from flashstream.store.vram_buffers import COUNTER_COUNT, STAGING_BYTES, VramBuffers

MAX_DECODE_TOKENS = 8  # in a pass that takes the decode kernels, and not those for tensor cores
_STAGING_SLOT_BYTES = STAGING_BYTES // 2


class VramArena:
    def __init__(self, start: int, nbytes: int) -> None:
        self.start, self.end = start, start + nbytes

    def contains(self, addresses: Any) -> Any:
        """`addresses` is an integer or an array."""
        return (addresses >= self.start) & (addresses < self.end)


class CudaContext:
    """Kernels may access only VRAM, the mirror, `allocate_pinned` arrays and the RAM arena."""

    def __init__(self, driver: Driver, nbytes: int, buffers: VramBuffers, host: CpuDevice) -> None:
        self.driver, self.properties, self.host = driver, driver.properties, host
        self.memory = VramArena(driver.allocate_vram(nbytes + PAGE), nbytes)  # for vector loads
        ranges = starmap(range, pairwise(accumulate(buffers, initial=self.memory.start)))
        self.workspace, self.scratch, self.spans, self._tables, self.upload_slots = ranges
        self.stream, self.upload_stream = Stream(driver), Stream(driver)
        self.launch = self.stream.launch
        self.mirror_offset = driver.allocate_pinned(buffers.workspace + PAGE) - self.memory.start
        self.host_arena_offset = 0  # from a RAM arena's address to the one that kernels use
        # If set, a token's result depends neither on its pass nor on where the weights are cached.
        self.is_repeatable = False
        self.mirrors_routes = False  # whether the host needs each layer's routing
        self.can_capture = True
        # Each waits until its owner's copies no longer read the RAM arena.
        self.upload_barriers: list[Callable[[], None]] = []
        self.reset_callbacks: list[Callable[[], None]] = []  # run after a pass has failed
        staging = self.allocate_pinned(STAGING_BYTES).reshape(2, -1)
        self._staging_slots = cycle([(s.data, s.ctypes.data, self.create_event()) for s in staging])
        self._staging, self._staging_address, self._staging_event = next(self._staging_slots)
        self._staging_offset = 0
        self._constants: dict[bytes, int] = {}
        # Zeros between launches. They count finished programs, so that the last one can reduce.
        self.counters = self.upload_table(np.zeros(COUNTER_COUNT, np.int32))
        self.rates, self.uploads = OffloadRates(), UploadRing(self)

    def uses_decode_kernels(self, token_count: int) -> bool:
        """Those kernels give each token the same bits in a pass of any size."""
        return self.is_repeatable or token_count <= MAX_DECODE_TOKENS

    def create_event(self) -> Event:
        return Event(self.driver)

    def pin_host_arena(self) -> None:
        arena = self.host.host_memory
        nbytes = round_up(arena.end - arena.start, PAGE)
        self.host_arena_offset = self.driver.register_host(arena.start, nbytes) - arena.start

    def allocate_pinned(self, nbytes: int) -> np.ndarray:
        """Return uint8 zeros that kernels and copies can access, valid until the device closes."""
        (array := view_host_bytes(self.driver.allocate_pinned(nbytes), nbytes))[:] = 0
        return array

    def allocate_table(self, nbytes: int) -> int:
        """Return permanent VRAM, aligned to 128 bytes."""
        if (nbytes := round_up(nbytes, 128)) > len(self._tables):
            raise FlashStreamError(
                f"a table needs {nbytes:,} bytes of VRAM, and the plan left {len(self._tables):,}"
            )
        address, self._tables = self._tables.start, self._tables[nbytes:]
        return address

    def upload_table(self, values: np.ndarray) -> int:
        self.write(address := self.allocate_table(values.nbytes), values)
        return address

    def upload_constant(self, values: np.ndarray) -> int:
        """As `upload_table`, for a small table that never changes. Equal ones share memory."""
        if (key := values.tobytes()) not in self._constants:
            self._constants[key] = self.upload_table(values)
        return self._constants[key]

    def write(self, address: int, values: np.ndarray | bytes) -> None:
        """Copy `values` to VRAM in the order of `stream`, without waiting. No graph repeats it."""
        data = values if isinstance(values, bytes) else values.ravel().view(np.uint8).data
        stream = self.stream
        stream.flush()
        commands, stream.captured_commands = stream.captured_commands, None
        for start in range(0, len(data), _STAGING_SLOT_BYTES):
            part = data[start : start + _STAGING_SLOT_BYTES]
            if self._staging_offset + len(part) > _STAGING_SLOT_BYTES:
                stream.record(self._staging_event)
                self._staging, self._staging_address, self._staging_event = next(
                    self._staging_slots
                )
                self._staging_event.synchronize()
                self._staging_offset = 0
            offset = self._staging_offset
            self._staging[offset : offset + len(part)] = part
            self._staging_offset += round_up(len(part), 64)
            stream.copy(address + start, self._staging_address + offset, len(part))
        stream.captured_commands = commands

    def get_mirror_tensor(self, tensor: Tensor) -> Tensor:
        """The mirror has a byte of pinned RAM for each of the workspace. Nothing syncs the two."""
        return tensor._replace(address=tensor.address + self.mirror_offset)

    def start_download(self, address: int, nbytes: int) -> None:
        """Queue a copy of workspace bytes to the mirror."""
        self.stream.copy(address + self.mirror_offset, address, nbytes)
