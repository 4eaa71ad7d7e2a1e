"""Files in the cache directory. Any may be corrupt, so each is verified with a checksum."""

import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path

from flashstream.utils.files import write_atomically

MAX_FILE_BYTES = 16 << 20  # far above any valid file; a larger one is corrupt, and is not read
_CHECKSUM_BYTES = 32


def _compute_checksum(path: Path, data: bytes) -> bytes:
    """Hash `data` and the name of `path`, so that an intact file under the wrong name fails."""
    return hashlib.sha256(os.fsencode(f"{path.parent.name}/{path.name}\0") + data).digest()


def read_cache_file(path: Path) -> bytes | None:
    """Return the data of the cache file at `path`, or None if it is missing or corrupt."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            return None
        content = path.read_bytes()
    except OSError:
        return None
    data, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    return data if checksum == _compute_checksum(path, data) else None


def write_cache_file(path: Path, data: bytes) -> None:
    """Replace whatever is at `path` atomically, so that no process reads a partial file."""
    create_directory(path.parent)
    if path.is_dir():
        remove_path(path)
    with write_atomically(path, durable=False) as file:
        file.write(data + _compute_checksum(path, data))


def create_directory(directory: Path) -> None:
    """Create `directory`. A file at that path may be the user's, so it is renamed, not deleted."""
    if directory.is_file():
        with suppress(FileNotFoundError):  # another process renamed it first
            directory.rename(directory.with_name(f"{directory.name}.{os.urandom(4).hex()}.damaged"))
    directory.mkdir(parents=True, exist_ok=True)


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree, whatever its permissions. Symlinks are not followed."""
    if path.is_symlink() or not path.is_dir():
        return path.unlink(missing_ok=True)
    path.chmod(stat.S_IRWXU)
    for child in path.iterdir():
        remove_path(child)
    path.rmdir()
