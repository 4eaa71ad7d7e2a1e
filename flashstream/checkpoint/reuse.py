"""Build on an existing store: copy the layers whose files are unchanged, or check it in place."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from flashstream.architecture import Architecture
from flashstream.architecture.serialization import deserialize_architecture
from flashstream.checkpoint.formats.base import CONVERTER_REVISION
from flashstream.errors import StoreError
from flashstream.store.layouts import BlockOrder, Table
from flashstream.store.manifest import StorePart, TableEntry, compute_digest
from flashstream.store.roles import TableRole
from flashstream.store.shard import Shard, get_checksums, read_order, write_checksums
from flashstream.store.verify import find_errors
from flashstream.utils.progress import ProgressCallback

type TableGroup = int | TableRole  # tables that are reused together: a layer's, or else one role's

# Keys of config.json that no table depends on.
_IGNORED_CONFIG_KEYS = {
    *("_name_or_path", "transformers_version", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    *("max_position_embeddings", "rope_parameters", "rope_scaling", "rope_theta"),
}


def get_group(table: Table) -> TableGroup:
    return table.role if table.layer is None else table.layer


def _strip_ignored_keys(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _strip_ignored_keys(value) if key == "text_config" and value else value
        for key, value in config.items()
        if key not in _IGNORED_CONFIG_KEYS
    }


def _get_weight_entries(part: StorePart) -> dict[str, TableEntry]:
    derived_roles = TableRole.TOKENIZER, TableRole.FFN_ORDER
    return {name: e for name, e in part.entries.items() if e.table.role not in derived_roles}


class BaseStore:
    """A committed part, of the store that is being written or of another."""

    def __init__(self, root: Path, part: StorePart) -> None:
        self.root, self.part = root, part
        self.groups = {get_group(entry.table) for entry in _get_weight_entries(part).values()}
        self._original_stamps: dict[str, str] = {}

    @property
    def architecture(self) -> Architecture:
        return deserialize_architecture(self.part.info["model"])

    @property
    def has_old_layout(self) -> bool:
        tables = (entry.table for entry in self.part.entries.values())
        return any(m.order is BlockOrder.LINES for table in tables for m in table.matrices.values())

    def find_unchanged_files(
        self, verification: dict[str, Any] | None, config: dict[str, Any]
    ) -> set[str]:
        """Return the verified files that would be converted to the same tables again."""
        info = self.part.info
        stored = info.get("verification")
        if not (stored and verification) or self.has_old_layout:
            return set()
        old = [stored["options"], _strip_ignored_keys(info["source_config"]), info["revision"]]
        new = [verification["options"], _strip_ignored_keys(config), CONVERTER_REVISION]
        if compute_digest(old) != compute_digest(new):
            return set()
        hashes = verification["files"]
        return {name for name in hashes if stored["files"].get(name) == hashes[name]}

    def get_entries(self, groups: Collection[TableGroup]) -> dict[str, TableEntry]:
        entries = self.part.entries.items()
        return {name: entry for name, entry in entries if get_group(entry.table) in groups}

    def select_intact(self, groups: set[TableGroup], progress: ProgressCallback) -> set[TableGroup]:
        part = replace(self.part, entries=self.get_entries(groups))
        corrupt = (part.entries[name].table for name in find_errors(self.root, part, progress))
        return groups.intersection(self.groups).difference(map(get_group, corrupt))

    def read_batches(self, table: Table) -> Iterable[np.ndarray]:
        return Shard(self.root, self.part.entries[table.name]).iter_batches()

    def get_original_stamp(self, name: str) -> str:
        """Return the stamp that a table had before calibration reordered its chunks."""
        entry = self.part.entries[name]
        if not (table := entry.table).shuffle_window:
            return entry.stamp
        if name not in self._original_stamps:
            try:
                rows = read_order(self.root, self.part.entries[table.order_table.name])
                batches = Shard(self.root, entry).iter_batches()
                checksums = [get_checksums(batch, table.chunk_bytes).copy() for batch in batches]
            except StoreError:
                return ""
            self._original_stamps[name] = compute_digest(np.concatenate(checksums)[rows].tobytes())
        return self._original_stamps[name]

    def find_different_groups(self, part: StorePart) -> set[TableGroup]:
        """Return the groups in which `part` has other tables or other values."""
        stored, actual = _get_weight_entries(self.part), _get_weight_entries(part)

        def is_equal(name: str) -> bool:
            if name not in stored or name not in actual:
                return False
            if stored[name].table.matrices != actual[name].table.matrices:
                return False
            stamp = actual[name].stamp
            return stamp == stored[name].stamp or stamp == self.get_original_stamp(name)

        entries = (stored | actual).items()
        return {get_group(entry.table) for name, entry in entries if not is_equal(name)}


class StampRecorder:
    """A substitute for StoreWriter that computes stamps to compare with `base`, and
    writes nothing.
    """

    def __init__(self, base: BaseStore) -> None:
        self._base, self.part = base, replace(base.part, entries={})
        self.read_batches = base.read_batches  # only resumed tables are read

    def require_space(self, nbytes: int) -> None:
        """Do nothing, since stamps need no disk space."""

    def resume_table(self, table: Table) -> bool:
        """Assume the stored table's stamp, which the source confirms if it has produced it."""
        if table.name not in self._base.part.entries:
            return False
        stamp = self._base.get_original_stamp(table.name)
        self.part.entries[table.name] = TableEntry(table, "", stamp, "")
        return True

    def write_table(self, table: Table, batches: Iterable[np.ndarray]) -> None:
        stamp = compute_digest(b"".join(map(write_checksums, batches)))
        self.part.entries[table.name] = TableEntry(table, "", stamp, "")

    def retain_tables(self, names: Collection[str]) -> None:
        self.part.entries = {n: entry for n, entry in self.part.entries.items() if n in names}
