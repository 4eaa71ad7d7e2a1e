"""Track which stores of the library are in use, and when each was last used.

A process keeps a marker file open for each store. POSIX systems lock it; Windows will not delete
it.
"""

import errno
import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from flashstream.errors import StoreError
from flashstream.library.entries import STORE_NAME_FILE, LibraryEntry
from flashstream.library.managed_store import ManagedStore
from flashstream.store.manifest import METADATA
from flashstream.systems import machine
from flashstream.utils import cache_files


def _get_marker_path(root: Path) -> Path:
    return machine.get_cache_directory() / "used" / root.name


def is_in_library(root: Path) -> bool:
    with suppress(OSError):
        return root.absolute().parent.samefile(machine.get_stores_directory())
    return False


def acquire_shared_lock(root: Path, cleanup: ExitStack) -> None:
    """Prevent removal of the store at `root` until `cleanup` exits."""
    marker = _get_marker_path(root)
    with suppress(OSError):  # nothing can be removed from a read-only cache
        cache_files.create_directory(marker.parent)
        file = cleanup.enter_context(marker.open("a+b"))
        os.utime(marker)
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(file, fcntl.LOCK_SH)


def assign_work_directory(work_directory: Path, root: Path) -> None:
    """Record which store a pull is for, so that `list` counts its files and `rm` deletes them."""
    cache_files.write_cache_file(work_directory / STORE_NAME_FILE, os.fsencode(root.name))


def get_last_used_time(entry: LibraryEntry) -> float:
    paths = _get_marker_path(entry.root), entry.root / METADATA, entry.root
    return next((path.stat().st_mtime for path in paths if path.exists()), 0)


def _acquire_exclusive_lock(entry: LibraryEntry, cleanup: ExitStack) -> None:
    marker = _get_marker_path(entry.root)
    try:
        if sys.platform != "win32" and marker.is_file():
            import fcntl

            fcntl.flock(cleanup.enter_context(marker.open("a+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        cache_files.remove_path(marker)
    except OSError as error:
        if isinstance(error, PermissionError if sys.platform == "win32" else BlockingIOError):
            message = f"{entry.names[0]} is in use; stop the program that has it first"
            raise StoreError(message) from None
        if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise StoreError(
                f"cannot tell whether {entry.names[0]} is in use, as the filesystem of {marker} "
                f"does not support flock ({error.strerror}); if it is not, delete {entry.root}"
            ) from None
        raise


def remove_entry(entry: LibraryEntry) -> None:
    """Delete a store and the downloads of any unfinished pull. Raise StoreError if it is in use."""
    try:
        with ExitStack() as cleanup:
            _acquire_exclusive_lock(entry, cleanup)
            for directory in (*entry.get_temporary_directories(), entry.root):
                cache_files.remove_path(directory)
            ManagedStore(entry.root).invalidate()
    except OSError as error:
        raise StoreError(f"cannot remove {entry.root}: {error}") from error
