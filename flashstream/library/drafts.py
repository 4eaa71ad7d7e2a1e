"""Add a draft model to a store, without the store's own checkpoint."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from flashstream.checkpoint.convert import lock_store, make_draft_conversion
from flashstream.checkpoint.drafts import DraftingModel, check_draft
from flashstream.checkpoint.resolve import open_source
from flashstream.checkpoint.update import PartUpdater
from flashstream.library import usage_locks
from flashstream.library.managed_store import ManagedStore
from flashstream.planning.stored_model import StoredModel
from flashstream.store.manifest import DRAFT, StorePart
from flashstream.store.roles import TableKey, TableRole
from flashstream.store.verify import find_corruption
from flashstream.store.writer import StoreWriter
from flashstream.utils.progress import ignore_progress
from flashstream.utils.terminal import ProgressBar, print_note


def _make_candidate(model: StoredModel) -> DraftingModel:
    has_tokenizer = model.get_tables(TableRole.TOKENIZER)
    tokenizer = model.open_shard(TableRole.TOKENIZER).read_bytes("json") if has_tokenizer else None
    return DraftingModel(model.architecture, tokenizer)


def copy_part(source_root: Path, part: StorePart, root: Path, part_name: str) -> None:
    """Commit `part`, without any tokenizer, as the part `part_name` of the store at `root`."""
    with lock_store(writer := StoreWriter(root)):
        writer.begin_part(part_name, part.key)
        entries = [e for e in part.entries.values() if e.table.role is not TableRole.TOKENIZER]
        writer.copy_tables(source_root, entries)
        writer.commit(part.info)


def _copy_as_draft(store: Path, root: Path) -> None:
    draft, target = StoredModel.open(store), StoredModel.open(root)
    check_draft(draft.weights.info["name"], _make_candidate(draft), _make_candidate(target))
    current = target.parts.get(DRAFT)
    if not current or (current.key, current.info) != (draft.weights.key, draft.weights.info):
        copy_part(store, draft.weights, root, DRAFT)


def _convert_as_draft(model: str, root: Path) -> None:
    with ProgressBar(in_bytes=True) as bar, open_source(model, bar, DRAFT) as source:
        if source.work_directory and usage_locks.is_in_library(root):
            usage_locks.assign_work_directory(source.work_directory, root)
        conversion = make_draft_conversion(source, _make_candidate(StoredModel.open(root)))
        with lock_store(writer := StoreWriter(root)):
            PartUpdater(conversion, writer, DRAFT, threads=1, progress=bar).update_part()


def add_draft(root: Path, draft: Path | str) -> None:
    """`draft` is a store's directory if it is a Path, and otherwise a checkpoint's path or name."""
    write: Callable[[], None] = partial(_convert_as_draft, str(draft), root)
    if isinstance(draft, Path):
        write = partial(_copy_as_draft, draft, root)
    if usage_locks.is_in_library(root):
        ManagedStore(root).modify(write)
    else:
        write()


def _read_tokenizer_stamp(model: StoredModel) -> str | None:
    entry = model.weights.entries.get(TableKey(TableRole.TOKENIZER).name)
    return entry.stamp if entry else None


def inherit_draft(old_root: Path, new_root: Path) -> None:
    """Copy an intact draft to another revision of the same model, if that has the same tokens."""
    old, new = StoredModel.open(old_root), StoredModel.open(new_root)
    if not (draft := old.parts.get(DRAFT)) or DRAFT in new.parts:
        return
    has_same_tokens = _read_tokenizer_stamp(old) == _read_tokenizer_stamp(new)
    if has_same_tokens and not find_corruption(old_root, draft, ignore_progress):
        copy_part(old_root, draft, new_root, DRAFT)
    else:
        print_note(f"The draft model {draft.info['name']} is not kept; add it again with --draft")
