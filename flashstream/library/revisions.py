"""Give names to stores, move them to newer revisions, and remove them.

A store is deleted with its last name. A pull takes away only the name that it was given, so a name
that pins a revision keeps its store until `rm`.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from flashstream.checkpoint.convert import lock_store
from flashstream.checkpoint.provenance import (
    SourceRecord,
    get_sources,
    make_source_fields,
    merge_sources,
)
from flashstream.checkpoint.reuse import BaseStore
from flashstream.errors import StoreError
from flashstream.library import usage_locks
from flashstream.library.drafts import copy_part, inherit_draft
from flashstream.library.entries import Alias, LibraryEntry
from flashstream.library.lookup import list_aliases
from flashstream.library.managed_store import ManagedStore
from flashstream.store.manifest import PREDICTORS, WEIGHTS, write_manifest
from flashstream.store.verify import find_corruption
from flashstream.store.writer import StoreWriter
from flashstream.utils.progress import ignore_progress
from flashstream.utils.terminal import print_note

type _Edit = Callable[[list[SourceRecord]], list[SourceRecord]]


def _write_sources(root: Path, edit: _Edit) -> None:
    with lock_store(writer := StoreWriter(root)):
        info = writer.parts[WEIGHTS].info
        info |= make_source_fields(edit(get_sources(info)))
        write_manifest(root, writer.parts)


def _edit_sources(root: Path, edit: _Edit) -> None:
    ManagedStore(root).modify(lambda: _write_sources(root, edit))


def add_source(root: Path, source: SourceRecord | None) -> None:
    """Make the name in `source` find the store from now on."""
    if source and source not in get_sources(LibraryEntry(root).info):
        _edit_sources(root, lambda sources: merge_sources(*sources, source))


def inherit_sources(old_root: Path, new_root: Path) -> None:
    """Give a corrupt store's names to its replacement. The caller holds the store's lock."""
    old_sources = get_sources(LibraryEntry(old_root).info)
    _write_sources(new_root, lambda sources: merge_sources(*old_sources, *sources))


def remove_aliases(aliases: list[Alias]) -> bool:
    """Remove these names of one store. Return whether they were its last, and it was deleted."""
    entry, removed = LibraryEntry(aliases[0].entry.root), [alias.source for alias in aliases]
    if is_last := all(alias.source in removed for alias in entry.aliases):
        usage_locks.remove_entry(entry)
    else:
        _edit_sources(entry.root, lambda sources: [s for s in sources if s not in removed])
    return is_last


def inherit_calibration(old_root: Path, new_root: Path) -> None:
    """Copy the predictors, if both stores compute the same. The caller holds the new one's lock."""
    old_parts, new_parts = LibraryEntry(old_root).parts, LibraryEntry(new_root).parts
    predictors = old_parts.get(PREDICTORS)
    if not predictors or PREDICTORS in new_parts:
        return
    old = BaseStore(old_root, old_parts[WEIGHTS]).architecture
    new = BaseStore(old_root, new_parts[WEIGHTS]).architecture
    is_same_model = replace(old, max_context=new.max_context) == new
    is_applicable = is_same_model and predictors.info["weights"] == new_parts[WEIGHTS].content_hash
    if is_applicable and not find_corruption(old_root, predictors, ignore_progress):
        copy_part(old_root, predictors, new_root, PREDICTORS)


def _has_same_name(alias: Alias, source: SourceRecord) -> bool:
    """The repository may have been renamed since `alias` was recorded."""
    repo, tag, revision = alias.hub_name
    is_same_repo = repo.lower() in (source["repo"].lower(), source["asked_repo"].lower())
    variant = source["tag"], source["revision"], source["quant"]
    return bool(alias.source) and is_same_repo and (tag, revision, alias.quant) == variant


def find_base_store(source: SourceRecord, file_hashes: dict[str, dict[str, str]]) -> Path | None:
    """Return the revision of the same model that has the most of these files."""

    def rank_alias(alias: Alias) -> tuple[int, bool]:
        stored_hashes = (alias.entry.info.get("verification") or {}).get("files", {})
        matches = (stored_hashes.get(name) == hashes for name, hashes in file_hashes.items())
        return sum(matches), _has_same_name(alias, source)

    revisions = [
        alias
        for alias in list_aliases()
        if _has_same_name(alias, source | {"revision": alias.hub_name.revision})
    ]
    return max(revisions, key=rank_alias).entry.root if revisions else None


def _supersede_aliases(aliases: list[Alias], new_root: Path) -> None:
    old_root, sources = aliases[0].entry.root, [alias.source for alias in aliases]

    def inherit_parts() -> None:
        inherit_calibration(old_root, new_root)
        inherit_draft(old_root, new_root)

    try:
        ManagedStore(new_root).modify(inherit_parts)
        remove_aliases(aliases)
    except (StoreError, OSError) as error:
        print_note(f"The older revision stays, as {old_root.name}: {error}")
        with suppress(StoreError, OSError):
            _edit_sources(
                old_root, lambda old: [s | {"superseded": True} if s in sources else s for s in old]
            )


def supersede_older_stores(source: SourceRecord, new_root: Path) -> None:
    """Take the name in `source` from other stores. `new_root` inherits what was added to them."""
    aliases = [alias for alias in list_aliases() if _has_same_name(alias, source)]
    for root in {alias.entry.root for alias in aliases}:
        if not root.samefile(new_root):
            _supersede_aliases([alias for alias in aliases if alias.entry.root == root], new_root)
