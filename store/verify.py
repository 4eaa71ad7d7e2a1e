"""Check every checksum of a store."""

from pathlib import Path

from flashstream.errors import StoreError
from flashstream.store.manifest import StorePart
from flashstream.store.shard import SHARD, Shard
from flashstream.utils.progress import ProgressCallback


def find_errors(root: Path, part: StorePart, progress: ProgressCallback) -> dict[str, StoreError]:
    """Return an error for each table that is corrupt or unreadable, by the table's name."""
    errors, verified_bytes, total_bytes = {}, 0, part.nbytes
    for name, entry in part.entries.items():
        try:
            for batch in Shard(root, entry).iter_batches():
                verified_bytes += batch.size
                progress("Verifying", verified_bytes, total_bytes)
        except StoreError as error:
            errors[name] = error.with_traceback(None)
        except OSError as error:
            errors[name] = StoreError(f"cannot read {root / entry.path / SHARD}: {error.strerror}")
            errors[name].__cause__ = error
    return errors


def find_corruption(root: Path, part: StorePart, progress: ProgressCallback) -> list[str]:
    """Return an error message for each corrupt table."""
    return list(map(str, find_errors(root, part, progress).values()))


def is_read_failure(error: Exception) -> bool:
    """Return whether `error` is an I/O error on a possibly intact file, so a retry may succeed."""
    cause = error.__cause__ or error
    structural_errors = FileNotFoundError, IsADirectoryError, NotADirectoryError
    return isinstance(cause, OSError) and not isinstance(cause, structural_errors)
