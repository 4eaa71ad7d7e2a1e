"""Brings a store's mirrors up to date before a run. A mirror's failure is only a notice."""

import errno
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from flashstream.errors import FlashStreamError
from flashstream.kernels.expert_reads import MAX_DRIVES
from flashstream.planning.plan import Plan
from flashstream.planning.planner import TYPICAL_CONTEXT
from flashstream.planning.stored_model import StoredModel
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.store.layouts import Table, ceil_div
from flashstream.store.manifest import TableEntry
from flashstream.store.mirror import Mirror, TableCopy
from flashstream.store.roles import TableKey
from flashstream.systems.mounts import is_unmounted
from flashstream.utils.files import get_free_disk_bytes
from flashstream.utils.locks import acquire_lock
from flashstream.utils.paths import expand_user_path
from flashstream.utils.sizes import MIB, format_size
from flashstream.utils.terminal import ProgressBar

MAX_MIRRORS = MAX_DRIVES - 1
RESERVED_DISK_BYTES = 256 * MIB  # left free for the drive's other users

type MirrorNames = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
type Copies = dict[TableKey, TableCopy]


def attach_mirrors(model: StoredModel, names: MirrorNames) -> StoredModel:
    """Return `model` with the distinct directories of `names`. Reject any that is invalid."""
    names = [names] if isinstance(names, str | os.PathLike) else names or []
    if not isinstance(names, Sequence) or not all(
        isinstance(n, str | os.PathLike) and n for n in names
    ):
        raise FlashStreamError(f"mirror must be a path or a list of paths, not {names!r}")
    directories = tuple(dict.fromkeys(expand_user_path(name).resolve() for name in names))
    if len(directories) > MAX_MIRRORS:
        raise FlashStreamError(f"give {MAX_MIRRORS} mirrors at most, not {len(directories)}")
    for directory in directories:
        if directory.is_relative_to(model.root.resolve()):
            raise FlashStreamError(
                f"the mirror {directory} is inside the store; choose a directory on another drive"
            )
    return replace(model, mirror_directories=directories)


def require_available(directory: Path) -> None:
    """Raise OSError if the drive of `directory` is absent. Its last component may be missing."""
    if is_unmounted(directory):
        raise OSError(errno.ENOENT, "no drive is mounted there")
    if not directory.parent.is_dir():
        raise OSError(errno.ENOENT, f"{directory.parent} does not exist")
    if directory.exists() and not directory.is_dir():
        raise OSError(errno.ENOTDIR, "it is not a directory")


def _add_side_scales(tables: Sequence[Table]) -> list[Table]:
    return [*tables, *(scales for table in tables if (scales := table.side_scales))]


def list_streamed_tables(plan: Plan) -> list[Table]:
    """Return the dense and expert tables that do not stay in memory at a typical context."""
    requirements, ram = plan.requirements, plan.ram
    page_count = ceil_div(plan.options.context or min(plan.context, TYPICAL_CONTEXT), PAGE_TOKENS)
    kv_bytes = requirements.compute_kv_bytes(page_count)
    top = ram.arena_bytes - kv_bytes - requirements.min_workspace_bytes
    tables = [
        blocks[0][0].table
        for blocks in ram.blocks.values()
        if any(offset + extent.nbytes > top for extent, offset in blocks)
    ]
    if requirements.caches_experts and plan.cached_expert_fraction < 1:
        tables += requirements.expert_tables
    return _add_side_scales(tables)


def _make_byte_counter(bar: ProgressBar, label: str, total_bytes: int) -> Callable[[int], None]:
    completed_bytes = 0

    def add_bytes(nbytes: int) -> None:
        nonlocal completed_bytes
        completed_bytes += nbytes
        bar(label, completed_bytes, total_bytes)

    return add_bytes


def _sum_bytes(entries: Sequence[TableEntry]) -> int:
    return sum(entry.table.nbytes for entry in entries)


def _delete_corrupt_copies(mirror: Mirror, entries: Sequence[TableEntry], bar: ProgressBar) -> None:
    entries = [entry for entry in entries if mirror.find_copy(entry)]
    add_bytes = _make_byte_counter(bar, f"Verifying {mirror.directory}", _sum_bytes(entries))
    for entry in entries:
        mirror.verify_copy(entry, add_bytes)
    mirror.unmark_suspect()


def _copy_tables(mirror: Mirror, entries: Sequence[TableEntry], bar: ProgressBar) -> None:
    """Copy those of `entries` that fit. Raise OSError if any was left out."""
    available_bytes, selected = get_free_disk_bytes(mirror.root) - RESERVED_DISK_BYTES, []
    for entry in entries:
        if entry.table.nbytes <= available_bytes:
            available_bytes -= entry.table.nbytes
            selected.append(entry)
    add_bytes = _make_byte_counter(bar, f"Copying to {mirror.directory}", _sum_bytes(selected))
    for entry in selected:
        mirror.write_copy(entry, add_bytes)
        if not mirror.verify_copy(entry, lambda nbytes: None):
            raise OSError(errno.EIO, "a copy failed its checksums when it was read back")
    if len(selected) < len(entries):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _update_mirror(mirror: Mirror, model: StoredModel, streamed: Sequence[TableEntry]) -> None:
    """A mirror that is up to date is neither locked nor written."""
    entries = list(model.entries.values())
    is_complete = all(map(mirror.find_copy, streamed))
    if is_complete and not (mirror.is_suspect or mirror.list_stale_files(entries)):
        return
    for directory in (mirror.directory, mirror.root.parent, mirror.root):
        directory.mkdir(exist_ok=True)
    with ExitStack() as cleanup, ProgressBar(in_bytes=True) as bar:
        acquire_lock(mirror.lock_path, f"copying to {mirror.directory}", cleanup)
        for path in mirror.list_stale_files(entries):
            with suppress(OSError):  # Windows may refuse while another process reads it
                path.unlink()
        if mirror.is_suspect:
            _delete_corrupt_copies(mirror, entries, bar)
        missing = [entry for entry in streamed if not mirror.find_copy(entry)]
        for entry in missing:
            mirror.delete_copy(entry)  # half of a copy would take the space of a whole one
        _copy_tables(mirror, missing, bar)


class MirrorSet:
    """The usable mirrors of a run. `copies` has an item for each."""

    def __init__(self, model: StoredModel, notify: Callable[[str], None]) -> None:
        self.copies: list[Copies] = []
        self._model, self._notify = model, notify
        self._mirrors: dict[Path, Mirror] = {}  # by root, until they fail

    def update(self, plan: Plan) -> None:
        """Copy the tables that `plan` streams to each of the model's `mirror_directories`."""
        model, notify = self._model, self._notify
        if not model.mirror_directories:
            return
        if not (streamed := [model.entries[table.key] for table in list_streamed_tables(plan)]):
            notify("No mirror is used, as no table is streamed in this much memory.")
            return
        # A long context evicts more, and an earlier run in less memory may have copied more.
        tables = _add_side_scales(
            [*plan.requirements.dense_tables, *plan.requirements.expert_tables]
        )
        for directory in model.mirror_directories:
            try:
                self._add_mirror(directory, streamed, [model.entries[t.key] for t in tables])
            except OSError as error:
                notify(f"The mirror {directory} is not used: {error.strerror}.")

    def _add_mirror(
        self, directory: Path, streamed: Sequence[TableEntry], usable: Sequence[TableEntry]
    ) -> None:
        require_available(directory)
        mirror, update_error = Mirror(directory, self._model.root), None
        try:
            _update_mirror(mirror, self._model, streamed)
        except OSError as error:
            update_error = error
        copies = {entry.table.key: copy for entry in usable if (copy := mirror.find_copy(entry))}
        if not copies:
            raise update_error or OSError(errno.EIO, "its files cannot be read")
        if update_error:
            copied_bytes = _sum_bytes([entry for entry in streamed if entry.table.key in copies])
            self._notify(
                f"The mirror {directory} holds {format_size(copied_bytes)} of the "
                f"{format_size(_sum_bytes(streamed))} streamed: {update_error.strerror}."
            )
        others = [self._model.root, *(other.directory for other in self._mirrors.values())]
        if other := next((p for p in others if p.stat().st_dev == directory.stat().st_dev), None):
            self._notify(
                f"The mirror {directory} is on the same drive as {other}, so it adds no speed."
            )
        self._mirrors[mirror.root] = mirror
        self.copies.append(copies)

    def report_failure(self, path: Path) -> None:
        """Record that a read of the copy at `path` failed, so that the next start repairs it."""
        if mirror := self._mirrors.pop(path.parent, None):
            mirror.mark_suspect()
            self._notify(
                f"The mirror {mirror.directory} is corrupt or unreadable, so this run stops using "
                "it. The next start repairs it."
            )
