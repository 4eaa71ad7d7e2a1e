"""The portable drive, whose threads stay in compiled code and so never take the GIL."""

import ctypes
import threading
from collections.abc import Mapping, Sequence

import numpy as np

from flashstream.kernels.drive_records import BOUNCE_BYTES, THREAD_DRIVE_RECORD, WORKER_RECORD
from flashstream.kernels.records import bind_function, get_function_address, set_fields
from flashstream.store.layouts import round_up
from flashstream.store.uncached.base import UncachedFile
from flashstream.streaming.drives.base import FileDrive, system_calls
from flashstream.systems import system

THREAD_COUNT = 8
_MAX_ALIGNMENT = 64 << 10  # a filesystem's block may be larger than a page


class ThreadDrive(FileDrive):
    _context_dtype = THREAD_DRIVE_RECORD
    _function_names = "submit_to_workers", "reap_from_workers"

    def __init__(self, kernels: Mapping[str, int], files: Sequence[UncachedFile]) -> None:
        super().__init__(kernels, files)
        is_direct = all(file.is_direct for file in files)
        self.description = f"{'direct' if is_direct else 'buffered'} I/O on threads"
        self._threads: list[threading.Thread] = []
        with self._resources as resources:
            calls = system_calls.create_worker_calls(resources)
            set_fields(
                self._context, **{name: self._store_call(call) for name, call in calls.items()}
            )
            set_fields(self._context, memmove=get_function_address(ctypes.memmove))
            workers = [self._create_worker() for _ in range(THREAD_COUNT)]
            resources.callback(self._stop_workers)
            for worker in workers:
                self._threads.append(threading.Thread(target=self._run, args=[worker], daemon=True))
                self._threads[-1].start()
            self._resources = resources.pop_all()

    def _create_worker(self) -> int:
        """Return the address of a new `WORKER_RECORD`. An unused buffer takes no RAM."""
        pages = np.frombuffer(system.allocate_pages(BOUNCE_BYTES + _MAX_ALIGNMENT), np.uint8)
        worker = np.zeros((), WORKER_RECORD)
        worker["bounce_buffer"] = round_up(self._retain(pages), _MAX_ALIGNMENT)
        worker["overlapped_event"] = system_calls.create_read_event(self._resources)
        return self._retain(worker)

    def _run(self, worker: int) -> None:
        bind_function(self._kernels["run_read_worker"], 2)(self.functions.context, worker)

    def _stop_workers(self) -> None:
        bind_function(self._kernels["stop_read_workers"], 2)(self.functions.context, THREAD_COUNT)
        for thread in self._threads:
            if thread.is_alive():  # an interrupt may have prevented its start
                thread.join()
