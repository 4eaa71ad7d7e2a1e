"""Bring a part of a store up to date with a conversion, fetching and writing as little as
possible.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from flashstream.checkpoint.formats.base import CONVERTER_REVISION
from flashstream.checkpoint.precision import PrecisionAudit
from flashstream.checkpoint.provenance import get_sources, make_source_fields, merge_sources
from flashstream.checkpoint.reuse import BaseStore, StampRecorder, TableGroup, get_group
from flashstream.checkpoint.table_specs import TableSpec, group_specs
from flashstream.errors import StoreError
from flashstream.store.layouts import CRC_BYTES, BlockOrder, Matrix, Table
from flashstream.store.manifest import StorePart, write_manifest
from flashstream.store.roles import TableKey, TableRole
from flashstream.store.shard import Shard
from flashstream.store.verify import find_corruption
from flashstream.store.writer import StoreWriter
from flashstream.utils.progress import ProgressCallback
from flashstream.utils.terminal import print_note

if TYPE_CHECKING:
    from flashstream.checkpoint.convert import Conversion


def _strip_orders(table: Table) -> dict[str, Matrix]:
    return {name: replace(m, order=BlockOrder.PLAIN) for name, m in table.matrices.items()}


def _find_stored_spec(spec: TableSpec, part: StorePart) -> TableSpec | None:
    """Return `spec` in the byte order of its table in `part`, if that has the same matrices."""
    entry = part.entries.get(spec.table.name)
    if not entry or _strip_orders(entry.table) != _strip_orders(spec.table):
        return None
    return replace(spec, table=replace(entry.table, shuffle_window=0))


def _adopt_float_layers(specs: list[TableSpec], part: StorePart) -> list[TableSpec]:
    """Return `specs`, with floats for the layers that a precision audit made so in `part`."""
    adopted = []
    for group in group_specs(specs):
        is_stored = all(_find_stored_spec(spec, part) for spec in group)
        if not is_stored and (make_unquantized := group[0].make_unquantized):
            floats = make_unquantized()
            group = floats if all(_find_stored_spec(spec, part) for spec in floats) else group
        adopted += group
    return adopted


def _has_same_first_batch(spec: TableSpec, shard: Shard) -> bool:
    if shard.table.shuffle_window:  # calibration has moved its neurons
        return True
    converted = next(TableSpec(shard.table, spec.inputs).iter_batches(scales=[]))
    stored = next(shard.iter_batches(len(converted)))
    return np.array_equal(converted[:, :-CRC_BYTES], stored[:, :-CRC_BYTES])


@dataclass
class PartUpdater:
    conversion: "Conversion"
    writer: StoreWriter
    part_name: str
    threads: int
    progress: ProgressCallback

    def update_part(
        self, other_base: BaseStore | None = None, force: bool = False, verify: bool = True
    ) -> None:
        """Create or update the part. A new one copies what it can from `other_base`.

        Unless `verify` is set, a part that was never checked against the Hub's hashes may stay
        unchecked.
        """
        conversion, part = self.conversion, self.writer.parts.get(self.part_name)
        base = BaseStore(self.writer.root, part) if part else other_base
        if base and part and part.key in conversion.keys:
            stored, current = part.info.get("verification"), conversion.info["verification"]
            needs_check = current and (stored["files"] != current["files"] if stored else verify)
            if needs_check and not force:
                return self._check_part(base)
            if not needs_check and self._is_up_to_date(base, force):
                return self._update_text(stored)
        groups = conversion.find_reusable_groups(base, self.progress) if base else set()
        self._write_part(base, groups)

    def _is_up_to_date(self, base: BaseStore, force: bool) -> bool:
        """Return whether `base` has these weights, which an earlier release may have read
        differently.

        An earlier format is accepted unless `force` is set, as rewriting would drop its
        calibration.
        """
        part, specs = base.part, _adopt_float_layers(self.conversion.specs, base.part)
        if base.has_old_layout:
            if force:
                return False
            if any(data.is_copied for spec in specs for data in spec.inputs.values()):
                specs = [s for s in specs if s.table.role is TableRole.VECTORS]  # the rest differ
        if (
            base.architecture != self.conversion.architecture
            or not all(_find_stored_spec(spec, part) for spec in specs)
            or find_corruption(base.root, part, self.progress)
            or (not base.has_old_layout and PrecisionAudit(base.read_batches).revise_specs(specs))
        ):
            return False
        return part.info.get("revision") == CONVERTER_REVISION or all(
            _has_same_first_batch(spec, Shard(base.root, part.entries[spec.table.name]))
            for spec in specs
        )

    def _check_part(self, base: BaseStore) -> None:
        """Convert again without writing, and replace only the groups that come out differently."""
        print_note(f"Checking {base.root} against the Hub's SHA-256, which reads the source once")
        conversion, equal_groups = self.conversion, set[TableGroup]()
        specs = _adopt_float_layers(conversion.specs, base.part)
        pairs = [(_find_stored_spec(spec, base.part), spec) for spec in specs]
        comparable_bytes = sum(stored.table.nbytes for stored, _ in pairs if stored)
        if comparable_bytes > base.part.nbytes / 2:  # or else most would be fetched twice
            recorder, specs = StampRecorder(base), [stored or new for stored, new in pairs]
            conversion.write_weights(recorder, specs, self.threads, self.progress)
            different_groups = base.find_different_groups(recorder.part)
            equal_groups = base.select_intact(base.groups - different_groups, self.progress)
            if not different_groups and equal_groups == base.groups:
                return self._update_text(conversion.info["verification"])
        print_note(f"{base.root} differs from what the Hub's files convert to, and is rewritten")
        self._write_part(base, equal_groups)

    def _write_part(self, base: BaseStore | None, reused_groups: set[TableGroup]) -> None:
        conversion, writer = self.conversion, self.writer
        pending_key = writer.read_pending().get("key")
        key = pending_key if pending_key in conversion.keys else conversion.keys[0]
        writer.begin_part(self.part_name, key)
        specs = [spec for spec in conversion.specs if get_group(spec.table) not in reused_groups]
        conversion.write_weights(writer, specs, self.threads, self.progress)
        if base:
            writer.copy_tables(base.root, base.get_entries(reused_groups).values(), self.progress)
        for table, batches in conversion.make_tokenizer_tables():
            writer.write_table(table, batches)
        # Calibration is tied to `content_hash`, and stays valid while the values are unchanged.
        has_same_values = base and not base.find_different_groups(writer.part)
        content_hash = base.part.content_hash if base and has_same_values else None
        writer.commit(self._merge_info(), content_hash)

    def _merge_info(self) -> dict[str, Any]:
        """Return the conversion's info, with the names that the same files already have here."""
        conversion, part = self.conversion, self.writer.parts.get(self.part_name)
        earlier_sources = get_sources(part.info) if part and part.key in conversion.keys else []
        sources = merge_sources(*earlier_sources, *get_sources(conversion.info))
        return conversion.info | make_source_fields(sources)

    def _update_text(self, verification: dict[str, Any] | None) -> None:
        """Bring the tokenizer and settings up to date, leaving the weights and the other parts."""
        writer, part = self.writer, self.writer.parts[self.part_name]
        entry, stored_tokenizer = part.entries.get(TableKey(TableRole.TOKENIZER).name), None
        with suppress(StoreError):  # a corrupt one is replaced
            stored_tokenizer = entry and Shard(writer.root, entry).read_bytes("json")
        info = self._merge_info() | {"name": part.info["name"], "verification": verification}
        info = json.loads(json.dumps(info))  # as it would be read back
        is_outdated, part.info = part.info != info, info
        if self.conversion.tokenizer and stored_tokenizer != self.conversion.tokenizer:
            writer.replace_weights(self.conversion.make_tokenizer_tables())
        elif is_outdated:
            write_manifest(writer.root, writer.parts)
