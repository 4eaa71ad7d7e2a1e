"""Jobs that need the converter or the network. An inference process runs them in a subprocess."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from flashstream.checkpoint.convert import make_source_record
from flashstream.checkpoint.footprint import PARENT_PROCESS_BYTES
from flashstream.checkpoint.formats.base import CONVERTER_REVISION
from flashstream.checkpoint.provenance import SourceRecord, is_verified
from flashstream.checkpoint.resolve import make_local_source, resolve_hub_name
from flashstream.checkpoint.source import CheckpointSource
from flashstream.errors import BudgetError, CheckpointError, FlashStreamError
from flashstream.library import conversion, lookup, revisions, usage_locks
from flashstream.library.drafts import inherit_draft
from flashstream.library.entries import (
    DEFAULT_QUANT,
    KEY_DIGITS,
    LibraryEntry,
    list_entries,
    require_available,
)
from flashstream.library.managed_store import ManagedStore
from flashstream.library.request import StoreLocation, StoreRequest
from flashstream.library.revisions import add_source
from flashstream.planning.options import PlanOptions
from flashstream.store.manifest import METADATA, WEIGHTS
from flashstream.systems import machine
from flashstream.utils.hub_names import HubName
from flashstream.utils.paths import expand_user_path, make_directory_label
from flashstream.utils.progress import ProgressCallback, ignore_progress
from flashstream.utils.sizes import MIB, format_size
from flashstream.utils.terminal import ProgressBar, print_note


@contextmanager
def _open_source(
    request: StoreRequest, progress: ProgressCallback = ignore_progress, keep: bool = False
) -> Iterator[CheckpointSource]:
    if name := resolve_hub_name(request.model):
        from flashstream.checkpoint.hub.workspace import open_pull

        with open_pull(name, progress, commit=request.commit, keep=keep) as checkpoint:
            yield checkpoint
    else:
        yield make_local_source(request.model)


def _find_entry_with_same_commit(checkpoint: CheckpointSource, quant: str) -> LibraryEntry | None:
    """Match by provenance: an offline conversion's key depends on a deletable download."""
    if not (source := make_source_record(checkpoint, quant)):
        return None
    expected = {name: source[name] for name in ("repo", "commit", "file", "quant")}.items()
    aliases = (a for a in lookup.list_aliases() if a.source and expected <= a.source.items())
    return next((alias.entry for alias in aliases), None)


def _get_store_root(checkpoint: CheckpointSource, request: StoreRequest) -> Path:
    """Return the same directory for the same files of a repository, under any name."""
    if entry := _find_entry_with_same_commit(checkpoint, request.quant):
        return expand_user_path(entry.root)
    suffixes = [f"-{key[:KEY_DIGITS]}" for key in checkpoint.compute_library_keys(request.quant)]
    roots = [entry.root for entry in list_entries()] if checkpoint.hub_record else []
    existing_roots = (root for root in roots if root.name.endswith(tuple(suffixes)))
    label = make_directory_label(checkpoint.name if checkpoint.hub_record else request.model)
    default_root = machine.get_stores_directory() / (label + suffixes[0])
    return expand_user_path(next(existing_roots, default_root))


def _check_budget(
    checkpoint: CheckpointSource, request: StoreRequest, options: PlanOptions
) -> None:
    """Raise BudgetError before a download if the budget cannot both convert and run the model."""
    min_bytes = conversion.get_min_conversion_budget(checkpoint) if request.budget else 0
    if checkpoint.download_bytes or options.budget < min_bytes:
        inference_bytes = conversion.get_min_inference_budget(checkpoint, request.quant, options)
        min_bytes = max(min_bytes, inference_bytes)
    if options.budget < min_bytes:
        raise BudgetError(
            f"a memory budget of {format_size(options.budget)} is too small to convert this model "
            f"and run it; the smallest that works is {min_bytes // MIB}M",
            min_bytes,
        )


def _locate(
    checkpoint: CheckpointSource, request: StoreRequest, options: PlanOptions | None
) -> Path:
    require_available(root := _get_store_root(checkpoint, request))
    if options and not os.path.exists(root / METADATA):
        _check_budget(checkpoint, request, options)
    return root


def locate_store(request: StoreRequest, options: PlanOptions | None) -> StoreLocation:
    """Fetch no weights. Raise BudgetError if the model cannot run with `options`."""
    with _open_source(request, keep=True) as checkpoint:
        return StoreLocation(_locate(checkpoint, request, options), CONVERTER_REVISION)


def _convert(
    checkpoint: CheckpointSource,
    request: StoreRequest,
    root: Path,
    bar: ProgressBar,
    verify: bool,
    output_root: Path,
) -> None:
    """Write `output_root`, which is the store at `root` or its replacement."""
    if not os.access(root.parent, os.W_OK):
        raise OSError(f"{root.parent} is read-only")
    source = make_source_record(checkpoint, request.quant)
    existing = LibraryEntry(root)
    base_store = None
    is_replacement = output_root != root and bool(existing.parts)
    if is_replacement and existing.parts[WEIGHTS].key in checkpoint.compute_keys(request.quant):
        base_store = root
    elif source and not existing.parts:
        base_store = revisions.find_base_store(source, checkpoint.file_hashes or {})
    action = "Pulling" if checkpoint.download_bytes else "Converting"
    print_note(f"{action} {request.model} into {root}")
    with ExitStack() as cleanup:
        if base_store:
            usage_locks.acquire_shared_lock(base_store, cleanup)
        job = conversion.ConvertOptions(
            request.quant, request.budget, base_store=base_store, verify=verify
        )
        part = job.convert(checkpoint, output_root, bar)
        if base_store:
            revisions.inherit_calibration(base_store, output_root)
    if base_store == root:
        inherit_draft(root, output_root)
        revisions.inherit_sources(root, output_root)
    print_note(conversion.format_summary(root, part))
    conversion.print_limitations(part)
    calibration_budget = max(request.budget - PARENT_PROCESS_BYTES, 0) if request.budget else None
    conversion.add_predictors(output_root, calibration_budget, threads=None)


def _prepare(
    checkpoint: CheckpointSource,
    request: StoreRequest,
    root: Path,
    bar: ProgressBar,
    verify: bool = False,
) -> None:
    """With `verify`, check a store that was never verified against the Hub's hashes."""
    try:
        with ExitStack() as cleanup:
            usage_locks.acquire_shared_lock(root, cleanup)
            if checkpoint.work_directory:
                usage_locks.assign_work_directory(checkpoint.work_directory, root)
            if entry := _find_entry_with_same_commit(checkpoint, request.quant):
                checkpoint.equivalent_keys = [entry.parts[WEIGHTS].key]
            store = ManagedStore(root, CONVERTER_REVISION, checkpoint.compute_keys(request.quant))
            info = LibraryEntry(root).info
            needs_check = verify and bool(info and checkpoint.file_hashes) and not is_verified(info)
            store.prepare(partial(_convert, checkpoint, request, root, bar, verify), needs_check)
            add_source(root, make_source_record(checkpoint, request.quant))
    except OSError as error:
        raise FlashStreamError(
            f"cannot convert {request.model} in the cache directory "
            f"{machine.get_cache_directory()}: "
            f"{error}. Name another one in FLASHSTREAM_CACHE, or make a store with convert."
        ) from error


def prepare_store(request: StoreRequest, root: Path) -> None:
    """Convert, resume, repair or update the store at `root`."""
    with ProgressBar(in_bytes=True) as bar, _open_source(request, bar) as checkpoint:
        _prepare(checkpoint, request, root, bar)


def pull_model(
    request: StoreRequest, options: PlanOptions | None
) -> tuple[Path, SourceRecord | None, bool]:
    """Locate and prepare a store, in a process that runs no model.

    Return its directory, its provenance, and whether its weights are unchanged.
    """
    with ProgressBar(in_bytes=True) as bar, _open_source(request, bar) as checkpoint:
        aliases = lookup.match_name(request.model, request.quant, lookup.list_aliases())
        if checkpoint.offline_error and any(alias.source for alias in aliases):
            raise checkpoint.offline_error  # an old download must not replace a newer store
        root = _locate(checkpoint, request, options)
        old_part = LibraryEntry(root).parts.get(WEIGHTS)
        machine.release_startup_memory()  # allocated by the planner
        _prepare(checkpoint, request, root, bar, verify=True)
    is_unchanged = bool(
        old_part and old_part.content_hash == LibraryEntry(root).parts[WEIGHTS].content_hash
    )
    return root, make_source_record(checkpoint, request.quant), is_unchanged


def verify_store(root: Path) -> None:
    ManagedStore(root).verify_if_changed()


def identify_legacy_store(root: Path, name: HubName) -> bool:
    """Return whether the store at `root`, which lacks provenance, was converted from `name`.

    This needs the original download in Hugging Face's cache.
    """
    from flashstream.checkpoint.hub.repository import Repository
    from flashstream.checkpoint.hub.workspace import make_hub_source

    try:
        with tempfile.TemporaryDirectory() as directory:
            repository = Repository(name, Path(directory), online=False)
            checkpoint = make_hub_source(repository, Path(directory), ignore_progress)
        if LibraryEntry(root).parts[WEIGHTS].key not in checkpoint.compute_keys(DEFAULT_QUANT):
            return False
    except CheckpointError:
        return False
    if os.access(root, os.W_OK):
        add_source(root, make_source_record(checkpoint, DEFAULT_QUANT))
    return True
