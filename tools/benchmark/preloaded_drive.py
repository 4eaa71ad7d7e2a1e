"""A drive that transfers nothing, for a machine whose virtual disk takes its cores' time.

An SSD writes to RAM with no help from the CPU. A hypervisor copies each byte, and may do so on the
cores that run the kernels. Here all experts are in RAM beside the arena, and a request only points
the kernels at its expert's copy. The cache, the queue and the checksums are unchanged.
"""

import os
from collections.abc import Mapping, Sequence

import numpy as np

from flashstream.kernels.drive import MAX_REQUESTS, READ_COMPLETION, DriveFunctions
from flashstream.kernels.records import set_fields
from flashstream.store.arena import Arena
from flashstream.store.reads import FileRead
from flashstream.streaming.reader import TableReader, TableSource
from tools.benchmark.pacing_records import PRELOADED_DRIVE_RECORD, PRELOADED_FILE_RECORD


def copy_table(reader: TableReader, source: TableSource) -> Arena:
    copy, nbytes = Arena(source.table.nbytes), source.table.chunk_bytes
    offsets = range(0, source.table.nbytes, nbytes)
    reads = [FileRead(source.shard.path, offset, nbytes, copy.start + offset) for offset in offsets]
    reader.disk.submit(reads)
    for read in reads:
        reader.disk.wait(read)
        read.raise_if_failed()
    return copy


class PreloadedDrive:
    description, describe_error = "preloaded", staticmethod(os.strerror)

    def __init__(
        self,
        kernels: Mapping[str, int],
        copies: Sequence[tuple[TableSource, Arena]],
        submit_ticks: int,
    ) -> None:
        """`copies` has an item for each file. A request takes `submit_ticks` of CPU time."""
        self._copies, self._context = copies, np.zeros((), PRELOADED_DRIVE_RECORD)
        rows = [(copy.start, s.table.chunk_bytes, s.addresses.ctypes.data) for s, copy in copies]
        self._files = np.array(rows, PRELOADED_FILE_RECORD)
        self._completions = np.zeros(MAX_REQUESTS, READ_COMPLETION)
        set_fields(
            self._context,
            files=self._files,
            completions=self._completions,
            submit_ticks=submit_ticks,
        )
        functions = kernels["submit_preloaded"], kernels["reap_preloaded"]
        self.functions = DriveFunctions(*functions, self._context.ctypes.data)

    def cancel(self) -> None:
        self._context["completion_count"] = 0

    close = cancel
