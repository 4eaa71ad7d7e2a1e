"""Prefixes on disk: a file for each KV page, named by a hash of everything that determines it.

A file holds the page's bytes, and then a little-endian CRC-32C of its own name and those bytes.
"""

import hashlib
import os
import threading
import time
from array import array
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import google_crc32c
import numpy as np

from flashstream.decoder.decoder import Decoder
from flashstream.decoder.kv_cache import KvCache
from flashstream.errors import FlashStreamError
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.store.layouts import ceil_div
from flashstream.utils.files import drop_cached_pages, flush_to_disk, write_atomically
from flashstream.utils.paths import expand_user_path

DIRECTORY_NAME = "flashstream-prompts"  # a subdirectory, so that no file of the user's is evicted
INDEX_DIRECTORY_NAME, INDEX_FILE_NAME = f"{DIRECTORY_NAME}.index", "files.sqlite"
PAGE, WINDOW, STATE = ".page", ".window", ".state"  # full attention, sliding window, recurrent
MAX_COPY_BYTES = 1 << 20
MAX_PENDING_SAVES = 16

MemoryRanges = list[tuple[int, int]]  # the addresses and sizes of a file's contents


def _split_ranges(ranges: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    for address, nbytes in ranges:
        for offset in range(0, nbytes, MAX_COPY_BYTES):
            yield address + offset, min(MAX_COPY_BYTES, nbytes - offset)


def create_private_directory(parent: Path, name: str = DIRECTORY_NAME) -> Path:
    path = expand_user_path(parent) / name
    path.mkdir(0o700, parents=True, exist_ok=True)
    if os.name == "posix":
        if path.is_symlink() or path.stat().st_uid != os.getuid():
            raise FlashStreamError(f"{path} is a link or another user's; choose another directory")
        path.chmod(0o700)
    return path


class _PendingSave:
    """A frozen copy of a cache, which references its pages until they are written."""

    def __init__(self, kv: KvCache) -> None:
        self.kv, self.is_cancelled, self.finished = kv, False, threading.Event()


class PromptCache:
    """A background thread writes the files. Only the caller's thread allocates or frees pages."""

    def __init__(
        self,
        directory: Path,
        max_bytes: int,
        identity: str,
        decoder: Decoder,
        notify: Callable[[str], None],
    ) -> None:
        """`identity` is a digest of the weights and options that determine the KV cache."""
        self._directory, self._max_bytes, self._identity = directory, max_bytes, identity
        self._decoder, self._layout, self._notify = decoder, decoder.plan.kv_layout, notify
        self._index_directory = create_private_directory(directory.parent, INDEX_DIRECTORY_NAME)
        self._pending_saves: list[_PendingSave] = []
        self._writer = ThreadPoolExecutor(1)

    def _iter_page_paths(self, kv: KvCache, tokens: list[int]) -> Iterator[Path]:
        identity = f"{self._identity} {kv.uses_long_rope}{' repeatable' * kv.is_repeatable}"
        prefix_hash = hashlib.sha256(identity.encode())
        for end in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
            prefix_hash.update(array("I", tokens[end - PAGE_TOKENS : end]))
            yield self._directory / f"{prefix_hash.hexdigest()[:40]}{PAGE}"

    def _get_ranges(self, kv: KvCache, page: int, suffix: str) -> MemoryRanges:
        """Locate the file `suffix` of `page`. A draft model's pages are cheap to recompute."""
        if suffix == STATE:
            return [(kv.states.get((page + 1) * PAGE_TOKENS, 0), self._layout.state_bytes)]
        pages = zip(kv.block_table[:, page].tolist(), self._layout.page_pools, strict=True)
        return [
            (address, pool.nbytes)
            for address, pool in pages
            if not pool.is_draft and bool(pool.window_size) == (suffix == WINDOW)
        ]

    def _read_file(self, kv: KvCache, paths: list[Path], page: int, suffix: str) -> bool:
        """Read the file `suffix` of `page` into `kv`. If it is corrupt, delete it."""
        path = paths[page].with_suffix(suffix)
        with suppress(OSError):
            with path.open("rb") as file:
                checksum = google_crc32c.value(path.name.encode())
                for address, nbytes in _split_ranges(self._get_ranges(kv, page, suffix)):
                    data = np.fromfile(file, np.uint8, nbytes)
                    checksum = google_crc32c.extend(checksum, data)
                    self._decoder.device.write_array(address, data)
                if file.read() == checksum.to_bytes(4, "little"):
                    drop_cached_pages(file)
                    return True
            path.unlink()  # after closing, for Windows
        return False

    def _find_resumable_pages(self, kv: KvCache, tokens: list[int]) -> list[Path]:
        """Return the pages of the longest prefix whose window and state are on disk too."""
        paths = [*takewhile(Path.exists, self._iter_page_paths(kv, tokens[:-1]))]
        window_page_count = ceil_div(kv.window_size, PAGE_TOKENS)
        while paths:
            window = paths[max(len(paths) - window_page_count, 0) :]
            has_state = not kv.is_recurrent or paths[-1].with_suffix(STATE).exists()
            if has_state and all(path.with_suffix(WINDOW).exists() for path in window):
                break
            paths.pop()
        return paths

    def load(self, kv: KvCache, tokens: list[int]) -> None:
        """Extend `kv` to the longest proper prefix of `tokens` that is on disk."""
        paths = self._find_resumable_pages(kv, tokens)
        if len(paths) * PAGE_TOKENS <= len(kv.tokens):
            return
        kv.trim(len(kv.tokens) // PAGE_TOKENS * PAGE_TOKENS)
        start_page = end_page = len(kv.tokens) // PAGE_TOKENS
        kv.allocate_pages(len(paths) * PAGE_TOKENS)
        self._decoder.evict_displaced_weights()
        while end_page < len(paths) and self._read_file(kv, paths, end_page, PAGE):
            end_page += 1
        length = end_page * PAGE_TOKENS
        if kv.window_size:
            window = range(start_page, end_page)[-ceil_div(kv.window_size, PAGE_TOKENS) :]
            window_start = window.start * PAGE_TOKENS if window.start > start_page else 0
            kv.prepare_write(len(kv.tokens), length, window_start)
            if not all(self._read_file(kv, paths, page, WINDOW) for page in window):
                return kv.trim(0)
        if kv.is_recurrent:
            if end_page < len(paths):
                return
            kv.mark_state_evictable(len(kv.tokens))
            kv.allocate_state(length)
            if not self._read_file(kv, paths, end_page - 1, STATE):
                return kv.trim(len(kv.tokens))
        kv.commit_tokens(0, tokens[:length])

    def _write_file(self, save: _PendingSave, path: Path, ranges: MemoryRanges) -> None:
        with write_atomically(path, durable=False, private=True) as file:
            checksum = google_crc32c.value(path.name.encode())
            for address, nbytes in _split_ranges(ranges):
                data = self._decoder.device.copy_to_host(address, nbytes)
                if save.is_cancelled:  # checked after copying, so that no reused page is saved
                    raise CancelledError
                checksum = google_crc32c.extend(checksum, data)
                file.write(data.data)
            file.write(checksum.to_bytes(4, "little"))
            flush_to_disk(file)

    def _select_files(self, kv: KvCache) -> tuple[dict[Path, MemoryRanges], int]:
        """Return the files of `kv` that fit in `max_bytes`, and the bytes that remain."""
        files, available_bytes = dict[Path, MemoryRanges](), self._max_bytes
        for page, path in enumerate([*self._iter_page_paths(kv, kv.tokens)]):
            has_window = bool(kv.window_size) and page * PAGE_TOKENS >= kv.oldest_position
            has_state = (page + 1) * PAGE_TOKENS in kv.states
            suffixes = [PAGE] + [WINDOW] * has_window + [STATE] * has_state
            page_files = {path.with_suffix(s): self._get_ranges(kv, page, s) for s in suffixes}
            nbytes = sum(4 + sum(size for _, size in ranges) for ranges in page_files.values())
            if nbytes > available_bytes:
                break
            files |= page_files
            available_bytes -= nbytes
        return files, available_bytes

    def _write_files(self, save: _PendingSave) -> None:
        try:
            # Only a run with a prompt cache loads SQLite.
            from flashstream.generation.prompt_cache_index import update_index

            files, available_bytes = self._select_files(save.kv)
            if save.is_cancelled:
                return
            index_path = self._index_directory / INDEX_FILE_NAME
            with update_index(index_path, self._directory, files, available_bytes):
                now_ns = time.time_ns()
                for index, (path, ranges) in enumerate(files.items()):
                    if not path.exists():
                        self._write_file(save, path, ranges)
                    # A page depends on those before it, so later ones are evicted first.
                    os.utime(path, ns=(now_ns - 1000 * index,) * 2)
        except CancelledError:
            pass
        except OSError as error:
            self._notify(f"The prompt could not be saved in {self._directory}: {error}")
        finally:
            save.finished.set()

    @property
    def pending_caches(self) -> list[KvCache]:
        return [save.kv for save in self._pending_saves]

    def save(self, kv: KvCache) -> None:
        """Queue the complete pages of `kv` for writing, without blocking."""
        if len(kv.tokens) >= PAGE_TOKENS:
            self.release_saved()
            if len(self._pending_saves) >= MAX_PENDING_SAVES:
                self.release_oldest(wait=False)
            save = _PendingSave(kv.create_frozen_copy())
            try:
                self._pending_saves.append(save)
                self._writer.submit(self._write_files, save)
            except RuntimeError:  # Python is exiting, and starts no thread
                self._write_files(save)
            except BaseException:
                save.is_cancelled = True
                save.finished.set()
                raise

    def wait_for_saves(self) -> None:
        """Block until every queued save has finished. Any thread may call this."""
        for save in list(self._pending_saves):
            save.finished.wait()

    def release_saved(self) -> None:
        while self._pending_saves and self._pending_saves[0].finished.is_set():
            self.release_oldest(wait=False)

    def release_oldest(self, wait: bool) -> bool:
        """Release the oldest save's pages, cancelling it unless `wait`. Return False if none."""
        if not self._pending_saves:
            return False
        if wait:
            self._pending_saves[0].finished.wait()
        self._pending_saves[0].is_cancelled = True
        self._pending_saves.pop(0).kv.trim(0)
        return True

    def close(self) -> None:
        """Finish the queued saves."""
        self._writer.shutdown()
