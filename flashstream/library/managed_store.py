"""A store in the library, which is converted again if it is corrupt.

Verifying every chunk at each start would take as long as reading the model. Instead, a record
stores the sizes and modification times of its files at the last verification. The store is verified
again only if they differ, or if a run finds a corrupt chunk.
"""

import os
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from pathlib import Path

from flashstream.errors import StoreError
from flashstream.library.entries import get_staging_root, require_available
from flashstream.store.manifest import (
    METADATA,
    WEIGHTS,
    compute_digest,
    read_manifest,
    read_pending,
)
from flashstream.store.shard import SHARD, get_file_version
from flashstream.store.verify import find_errors, is_read_failure
from flashstream.utils import cache_files
from flashstream.utils.locks import acquire_lock
from flashstream.utils.terminal import ProgressBar, print_note

_PATH_CONFLICT_ERRORS = (FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)

type ConvertFunction = Callable[[Path], None]  # into the given directory


class CorruptStoreError(StoreError):
    """The store's contents are invalid, as opposed to temporarily unreadable."""


def _is_path_conflict(error: Exception) -> bool:
    return isinstance(error.__cause__ or error, _PATH_CONFLICT_ERRORS)


class ManagedStore:
    def __init__(self, root: Path, revision: int = 0, keys: Collection[str] = ()) -> None:
        """`revision` is the converter's: a store from an earlier one is updated.

        If `keys` are given, a store whose conversion key is not among them holds another model.
        """
        self.root, self._revision, self._keys = root, revision, keys
        self._record_path = root.parent.with_name("verified") / root.name

    def _hash_file_versions(self) -> bytes:
        paths = [self.root / METADATA]
        for part in read_manifest(self.root).values():
            for entry in part.entries.values():
                paths += [self.root / entry.path / METADATA, self.root / entry.path / SHARD]
        return compute_digest([get_file_version(path.stat()) for path in paths]).encode()

    @property
    def is_ready(self) -> bool:
        """Whether the store can run without verification or conversion."""
        try:
            versions, is_outdated = self._hash_file_versions(), self._is_outdated()
        except (StoreError, OSError):
            return False
        # In a read-only cache, a check could neither be recorded nor lead to a repair.
        is_writable = os.access(self.root.parent, os.W_OK)
        is_verified = cache_files.read_cache_file(self._record_path) == versions
        return not is_writable or (is_verified and not is_outdated)

    def invalidate(self) -> None:
        """Make the next run verify every chunk: corruption can leave file times unchanged."""
        with suppress(OSError):
            self._record_path.unlink()

    def _is_expected_key(self, key: object) -> bool:
        return not self._keys or key in self._keys

    def _verify(self) -> None:
        """Raise CorruptStoreError, or StoreError if a file is temporarily unreadable."""
        require_available(self.root)
        try:
            parts = read_manifest(self.root)
            if WEIGHTS not in parts or not self._is_expected_key(parts[WEIGHTS].key):
                raise StoreError(f"{self.root} holds another model")
            with ProgressBar() as bar:
                for part in parts.values():
                    for error in find_errors(self.root, part, bar).values():
                        raise error
        except StoreError as error:
            if not is_read_failure(error):
                raise CorruptStoreError(str(error)) from error
            raise StoreError(
                f"{error}. The store is left as it is: try again, or if the error persists, run: "
                f"flashstream rm {self.root.name}"
            ) from error

    def _is_outdated(self) -> bool:
        """Return whether an earlier converter revision wrote the store."""
        return read_manifest(self.root)[WEIGHTS].info.get("revision", 1) < self._revision

    def _replace(self, convert: ConvertFunction) -> None:
        """Convert beside the store, and delete it only when the replacement is complete."""
        staging_root = get_staging_root(self.root)
        was_started = os.path.lexists(staging_root)
        try:
            convert(staging_root)
        except (StoreError, OSError) as error:
            is_resumable = self._is_expected_key(read_pending(staging_root).get("key"))
            if not was_started or (is_resumable and not _is_path_conflict(error)):
                raise
            cache_files.remove_path(staging_root)
            convert(staging_root)
        cache_files.remove_path(self.root)
        staging_root.rename(self.root)

    def _convert(self, convert: ConvertFunction) -> None:
        """Resume or update in place, or replace the store if an existing path conflicts."""
        existed = self.root.exists()
        try:
            convert(self.root)
        except (StoreError, OSError) as error:
            if not (existed and _is_path_conflict(error)):
                raise
            self._replace(convert)

    def _update(self, convert: ConvertFunction, always_convert: bool) -> None:
        if not os.path.lexists(self.root / METADATA):
            require_available(self.root)
            if os.path.lexists(get_staging_root(self.root)):
                return self._replace(convert)
            pending_key = read_pending(self.root).get("key")
            if not os.path.lexists(self.root) or self._is_expected_key(pending_key):
                return self._convert(convert)
        try:
            if not self.is_ready:
                self._verify()
        except CorruptStoreError as error:
            print_note(f"The library's store is corrupt, and is converted again: {error}")
            return self._replace(convert)
        if always_convert or self._is_outdated():
            self._convert(convert)

    def _acquire_lock(self, cleanup: ExitStack) -> None:
        lock_path = self._record_path.with_name(f"{self._record_path.name}.lock")
        with suppress(OSError):  # verifying an intact store needs no write access
            acquire_lock(lock_path, f"preparing {self.root}", cleanup)

    def _mark_verified(self) -> None:
        with suppress(OSError):  # the record is only an optimisation
            cache_files.write_cache_file(self._record_path, self._hash_file_versions())

    def verify_if_changed(self) -> None:
        """Verify the store unless `is_ready`. Raise StoreError if it is corrupt, without repairing
        it.
        """
        with ExitStack() as cleanup:
            self._acquire_lock(cleanup)
            if not self.is_ready:
                self._verify()
                self._mark_verified()

    def modify(self, change: Callable[[], None]) -> None:
        """Call `change` under the store's lock, and keep the verification record valid."""
        with ExitStack() as cleanup:
            self._acquire_lock(cleanup)
            was_ready = self.is_ready
            change()
            if was_ready:
                self._mark_verified()

    def prepare(self, convert: ConvertFunction, always_convert: bool = False) -> None:
        """Verify, repair or convert until `is_ready`. A file lock serialises processes."""
        cache_files.create_directory(self.root.parent)
        with ExitStack() as cleanup:
            self._acquire_lock(cleanup)
            if always_convert or not self.is_ready:
                self._update(convert, always_convert)
                self._mark_verified()
