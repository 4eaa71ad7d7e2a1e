"""Atomic and durable writes, disk space checks, and reading a user's text file."""

import errno
import os
import shutil
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from flashstream.errors import FlashStreamError, StoreError
from flashstream.utils.sizes import format_sizes

PARTIAL_SUFFIX = ".partial"  # of a file that is still being written
APPLE_DOUBLE_PREFIX = "._"  # of the attribute files that macOS creates on other filesystems
MAX_TEXT_BYTES = 16 << 20
_F_FULLFSYNC = 51  # macOS's
_FS_IOC_GETFLAGS, _FS_IOC_SETFLAGS = 0x8008_6601, 0x4008_6602  # Linux's
_FS_COMPR_FL, _FS_NOCOMP_FL = 0x4, 0x400
_FULL_DISK_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_UNWRITABLE_ERRNOS = *_FULL_DISK_ERRNOS, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOLCK
_REPLACE_RETRY_DELAYS_S = (0.01, 0.03, 0.1, 0.3, 1, 2)


def _sync_descriptor(descriptor: int, is_commit: bool) -> None:
    """Sync `descriptor`. If `is_commit`, also flush the drive's write cache on macOS.

    There, `fsync` leaves data in that cache, where a power failure loses it. Flushing the cache is
    slow, and persists everything synced earlier, so only a commit does it.
    """
    if is_commit and sys.platform == "darwin":
        import fcntl

        with suppress(OSError):  # network filesystems support only `fsync`
            fcntl.fcntl(descriptor, _F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _replace_file(source: Path, target: Path) -> None:
    """Retry on Windows, which fails while a reader or a virus scanner has either file open."""
    for delay_s in _REPLACE_RETRY_DELAYS_S if sys.platform == "win32" else ():
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay_s)
    source.replace(target)


@contextmanager
def write_atomically(
    path: Path,
    *,
    durable: bool = True,
    is_commit: bool = True,
    private: bool = False,
    locked: bool = False,
) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` when the block exits, or is deleted if it raises.

    durable: the file and its name are synced by then, and survive a power failure.
    is_commit: if False, they need only be durable after a later commit.
    private: only this user may read it.
    locked: the caller is the only writer. The partial file then has the fixed name
        `path.name + PARTIAL_SUFFIX`, so the next run reclaims one that a killed process left.
    """
    infix = "" if locked else f".{os.urandom(8).hex()}"
    partial = path.with_name(f"{path.name}{infix}{PARTIAL_SUFFIX}")
    mode = 0o600 if private else 0o666
    if locked:
        partial.unlink(missing_ok=True)
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if durable:
                file.flush()
                _sync_descriptor(file.fileno(), is_commit)
        _replace_file(partial, path)
    except BaseException:
        with suppress(OSError):  # report the original error instead
            partial.unlink()
        raise
    if durable:
        sync_directory(path.parent, is_commit)


def write_durably(path: Path, data: bytes, is_commit: bool = True) -> None:
    """Replace `path` with `data`. The caller must hold the lock of its directory."""
    with write_atomically(path, is_commit=is_commit, locked=True) as file:
        file.write(data)


def sync_directory(directory: Path, is_commit: bool = True) -> None:
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            _sync_descriptor(descriptor, is_commit)
        finally:
            os.close(descriptor)


def sync_file(path: Path) -> None:
    """Sync a file that was modified in place, or through a memory map."""
    with path.open("r+b") as file:
        _sync_descriptor(file.fileno(), is_commit=False)


def drop_cached_pages(file: BinaryIO) -> None:
    """Evict `file` from the page cache, which counts against a container's memory limit."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disable_compression(file: BinaryIO) -> None:
    """Disable compression of the new `file`. On Fedora's btrfs it saves little and slows reads."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):  # other filesystems have no such flag
            (flags,) = struct.unpack("l", fcntl.ioctl(file, _FS_IOC_GETFLAGS, bytes(8)))
            flags = flags & ~_FS_COMPR_FL | _FS_NOCOMP_FL
            fcntl.ioctl(file, _FS_IOC_SETFLAGS, struct.pack("l", flags))


def flush_to_disk(file: BinaryIO) -> None:
    """Sync the data written to `file` so far, and evict it from the page cache."""
    file.flush()
    os.fsync(file.fileno())
    drop_cached_pages(file)


def find_existing_ancestor(path: Path) -> Path:
    """Return `path` if it is a directory, and otherwise its nearest existing ancestor."""
    return next(filter(Path.is_dir, (path.absolute(), *path.absolute().parents)))


def get_free_disk_bytes(directory: Path) -> int:
    return shutil.disk_usage(find_existing_ancestor(directory)).free


def get_directory_bytes(directory: Path) -> int:
    total_bytes = 0
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):  # a running pull deletes files
            total_bytes += path.stat().st_size if path.is_file() else 0
    return total_bytes


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert the OSError of a full or read-only disk to an error that names the cache's `path`."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNWRITABLE_ERRNOS:
            raise
        raise FlashStreamError(
            f"cannot write {error.filename or path}: {error.strerror}; fix that, or set "
            "FLASHSTREAM_CACHE to another directory"
        ) from error


def require_disk_space(directory: Path, nbytes: int) -> None:
    if (free_bytes := get_free_disk_bytes(directory)) < nbytes:
        required, available = format_sizes(nbytes, free_bytes)
        raise StoreError(f"{directory} needs {required} more, and its disk has {available} free")


def read_text_file(path: Path) -> str:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise FlashStreamError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FlashStreamError(
            f"{path} is not UTF-8 (byte {error.start}); save it as UTF-8"
        ) from None
    if "\0" in text:
        raise FlashStreamError(f"{path} has NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    return text
