"""File locks between processes that share the cache directory."""

import os
from contextlib import ExitStack
from pathlib import Path

from flashstream.utils import cache_files
from flashstream.utils.terminal import print_note


def _is_usable(path: Path) -> bool:
    return path.is_file() and os.access(path, os.R_OK | os.W_OK)


def acquire_lock(path: Path, activity: str, exit_stack: ExitStack) -> None:
    """Lock `path` until `exit_stack` closes. While waiting, report the holder's `activity`."""
    from filelock import FileLock, Timeout

    cache_files.create_directory(path.parent)
    # Existence is tested first, or a lock that another process has just created would be deleted.
    if path.is_symlink() or (path.exists() and not _is_usable(path)):
        cache_files.remove_path(path)
    lock = FileLock(path)
    try:
        exit_stack.enter_context(lock.acquire(blocking=False))
    except Timeout:
        print_note(f"Waiting for another process that is {activity}")
        exit_stack.enter_context(lock.acquire())
