"""The Python half of each kind of `Drive`, which prepares the context of its compiled functions."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from flashstream.errors import FlashStreamError
from flashstream.store.reads import AsyncReader
from flashstream.store.uncached import open_files
from flashstream.store.uncached.base import UncachedFile
from flashstream.streaming.drives.aio import AioDrive
from flashstream.streaming.drives.base import FileDrive
from flashstream.streaming.drives.reader import DriveReader
from flashstream.streaming.drives.threads import ThreadDrive


def _can_use_aio(files: Sequence[UncachedFile]) -> bool:
    setting = os.environ.get("FLASHSTREAM_READER") or "auto"
    if setting not in ("auto", "threads"):
        raise FlashStreamError(f"FLASHSTREAM_READER must be auto or threads, not {setting!r}")
    is_allowed = setting == "auto" and sys.platform == "linux"
    return is_allowed and all(file.supports_sector_reads for file in files)


def open_drive(kernels: Mapping[str, int], files: Sequence[UncachedFile]) -> FileDrive:
    """Return the fastest drive for `files`, which the caller closes after the drive."""
    if _can_use_aio(files):
        with suppress(OSError):
            return AioDrive(kernels, files)
    return ThreadDrive(kernels, files)


def open_reader(kernels: Mapping[str, int], paths: Sequence[Path]) -> AsyncReader:
    """Return a reader of `paths`, with its own drive. Raise `StoreError` if opening fails."""
    files = open_files(paths)
    with ExitStack() as on_failure:
        for file in files.values():
            on_failure.callback(file.close)
        reader = DriveReader(open_drive(kernels, list(files.values())), files)
        on_failure.pop_all()
    return reader
