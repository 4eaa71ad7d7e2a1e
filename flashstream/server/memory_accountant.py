"""Divide the server's one reservation from the engine among its requests."""

import asyncio
import threading
from dataclasses import dataclass
from functools import partial

from flashstream.generation.engine import Engine
from flashstream.server.errors import ApiError
from flashstream.server.footprint import SMALL_REQUESTS_BYTES
from flashstream.server.scheduler import Scheduler
from flashstream.store.layouts import round_up
from flashstream.systems import machine
from flashstream.utils.sizes import MIB, format_size

STEP_BYTES = 2 * MIB  # growing waits for a pass to end, so the reservation grows in steps
RELEASE_DELAY_S = 1.0  # by then a finished request's objects are freed


@dataclass(eq=False)
class RequestReservation:
    """A handle for one request's memory. Only `MemoryAccountant` modifies it."""

    is_permanent: bool = False
    is_released: bool = False


class MemoryAccountant:
    """Any thread may reserve. Only the scheduler's thread resizes the engine's reservation."""

    def __init__(self, engine: Engine, scheduler: Scheduler) -> None:
        self._reservations, self._scheduler = engine.reservations, scheduler
        self._capacity = SMALL_REQUESTS_BYTES  # in bytes; the plan sets this much aside
        self._sizes: dict[RequestReservation, int] = {}
        self._lock = threading.Lock()

    def _compute_total(self, reservation: RequestReservation, nbytes: int) -> int:
        return sum(self._sizes.values()) - self._sizes.get(reservation, 0) + nbytes

    def _try_resize(self, reservation: RequestReservation, nbytes: int) -> bool:
        with self._lock:
            if reservation.is_released:
                self._sizes.pop(reservation, None)
            elif self._compute_total(reservation, nbytes) <= self._capacity:
                self._sizes[reservation] = nbytes
            else:
                return False
            return True

    def _try_set_capacity(self, nbytes: int) -> bool:
        nbytes = max(nbytes, SMALL_REQUESTS_BYTES)
        if is_reserved := self._reservations.reserve(self, nbytes - SMALL_REQUESTS_BYTES):
            self._capacity = nbytes
        return is_reserved

    def _grow_and_resize(self, reservation: RequestReservation, nbytes: int) -> None:
        while not self._try_resize(reservation, nbytes):
            with self._lock:
                total = self._compute_total(reservation, nbytes)
                is_alone = all(other is reservation or other.is_permanent for other in self._sizes)
            if self._try_set_capacity(round_up(total, STEP_BYTES)) or self._try_set_capacity(total):
                continue
            prefix = f"this request needs {format_size(nbytes)} beside the model"
            if is_alone and not self._scheduler.running:
                advice = "start the server with more --memory or a shorter --context"
                raise ApiError(f"{prefix}, which the budget cannot spare; {advice}", status=413)
            message = f"{prefix}, and others are using it; try again shortly"
            raise ApiError(message, status=429, code="memory_full")

    async def reserve(self, reservation: RequestReservation, nbytes: int) -> None:
        """Resize `reservation` to `nbytes`, or raise ApiError with status 413 or 429."""
        if not self._try_resize(reservation, nbytes):
            callback = partial(self._grow_and_resize, reservation, nbytes)
            await asyncio.wrap_future(self._scheduler.run_between_passes(callback))

    def reserve_blocking(self, reservation: RequestReservation, nbytes: int) -> None:
        if not self._try_resize(reservation, nbytes):
            callback = partial(self._grow_and_resize, reservation, nbytes)
            self._scheduler.run_between_passes(callback).result()

    def _release_unused(self) -> None:
        with self._lock:
            nbytes = max(round_up(sum(self._sizes.values()), STEP_BYTES), SMALL_REQUESTS_BYTES)
            if nbytes >= self._capacity:
                return
            self._capacity = nbytes
        machine.release_free_heap()
        self._try_set_capacity(nbytes)

    def release(self, reservation: RequestReservation) -> None:
        reservation.is_released = True
        self._try_resize(reservation, 0)
        self.schedule_release()

    def schedule_release(self) -> None:
        """Return unused capacity to the engine after `RELEASE_DELAY_S`."""
        if self._capacity > SMALL_REQUESTS_BYTES:
            callback = partial(self._scheduler.run_between_passes, self._release_unused)
            asyncio.get_running_loop().call_later(RELEASE_DELAY_S, callback)
