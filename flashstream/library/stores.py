"""Resolve a path or name to a store that is ready to run."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from flashstream.checkpoint.provenance import get_sources, is_verified
from flashstream.errors import CheckpointError, FlashStreamError, StoreError
from flashstream.library import lookup, usage_locks
from flashstream.library.entries import DEFAULT_QUANT, Alias, LibraryEntry, require_available
from flashstream.library.job_process import run_in_subprocess
from flashstream.library.managed_store import CorruptStoreError, ManagedStore
from flashstream.library.request import StoreLocation, StoreRequest
from flashstream.planning.options import PlanOptions
from flashstream.store.manifest import DRAFT, METADATA, PENDING, WEIGHTS, read_manifest
from flashstream.systems import machine
from flashstream.utils.hub_names import QUANTS, HubName, parse_hub_name
from flashstream.utils.paths import expand_user_path
from flashstream.utils.terminal import print_note


def is_store(path: Path) -> bool:
    return (path / METADATA).exists() or (path / PENDING).exists()


def _is_checkpoint(path: Path) -> bool:
    if is_store(path) or not path.exists():
        return False
    # Any other directory is opened as a store, whose error names what is missing.
    return not path.is_dir() or (path / "config.json").exists() or any(path.glob("*.gguf"))


def make_request(model: str, quant: str | None, budget: int | None) -> StoreRequest:
    """`quant` is one of `QUANTS`, or the quant of a GGUF file on the Hub."""
    if not expand_user_path(model).exists() and (name := parse_hub_name(model)):
        name, quant = lookup.split_quant(name, quant)
        model = str(lookup.resolve_owner(name))
    if quant not in (None, *QUANTS):
        raise FlashStreamError(f"quant must be one of {', '.join(QUANTS)} here, not {quant!r}")
    return StoreRequest(model, quant or DEFAULT_QUANT, budget)


def _find_legacy_store(name: HubName, quant: str | None) -> Alias | None:
    """Return a store of release 0.2, which recorded no owner, if it was made from `name`."""
    candidates = [alias for alias in lookup.list_aliases() if alias.entry.lacks_provenance]
    for alias in lookup.match_name(str(name._replace(repo=name.short_name)), quant, candidates):
        hub_name, _ = lookup.split_quant(name, quant)
        if run_in_subprocess("jobs:identify_legacy_store", alias.entry.root, hub_name):
            return alias
        print_note(
            f"{alias.entry.root} is not used, as nothing shows that it is {name.repo}. "
            f"To use it, give its own name: {alias.name}"
        )
    return None


def _find_alias(model: str, quant: str | None) -> Alias | None:
    if expand_user_path(model).exists():
        return None
    alias, name = lookup.find_alias(model, quant), parse_hub_name(model)
    return alias or (_find_legacy_store(name, quant) if name and "/" in name.repo else None)


def find_library_entry(model: str, quant: str | None = None) -> LibraryEntry | None:
    """Return the store that `model` names, or None. An existing path is never a name."""
    alias = _find_alias(model, quant)
    return alias.entry if alias else None


def _pin_commit(alias: Alias, name: HubName | None) -> None:
    """If `name` found the store by its commit, keep the store when its branch moves on."""
    if alias.source and name and name.revision not in (None, alias.hub_name.revision):
        source = alias.source | {"revision": name.revision}
        source.pop("superseded", None)
        with suppress(StoreError):  # it still runs, from a read-only or busy store
            run_in_subprocess("revisions:add_source", alias.entry.root, source)


class StoreHandle:
    """An open store, given by its directory, a checkpoint's path or a name.

    `rm` refuses the store until the handle is closed. A store outside the library is modified only
    by `add_draft`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        quant: str | None = None,
        budget: int | None = None,
        options: PlanOptions | None = None,
    ) -> None:
        """`budget` bounds a conversion, in bytes.

        A model is fetched only if `options` are given and it can run with them.
        """
        self._exit_stack = ExitStack()
        self.root, self._budget = expand_user_path(model), budget
        self._managed_store: ManagedStore | None = None
        self._request: StoreRequest | None = None  # unless the store was found by name
        is_name = isinstance(model, str) and not self.root.exists()
        if alias := is_name and _find_alias(str(model), quant):
            self.root, self._managed_store = alias.entry.root, ManagedStore(alias.entry.root)
            if options:
                _pin_commit(alias, parse_hub_name(str(model)))
        elif _is_checkpoint(self.root) or (is_name and options and parse_hub_name(str(model))):
            self._request = make_request(os.fspath(model), quant, budget)
            location: StoreLocation = run_in_subprocess("jobs:locate_store", self._request, options)
            self.root, self._managed_store = location.root, ManagedStore(*location)
        elif is_name and parse_hub_name(str(model)):
            raise StoreError(
                f"{model} is not a FlashStream store, nor in the library; `flashstream list` shows "
                "what is, and `flashstream pull` fetches a model"
            )
        elif not self.root.exists():
            require_available(self.root)
            raise StoreError(f"{model}: no such file or directory")
        elif quant:
            raise FlashStreamError(f"{model} is a store, so its quant cannot be changed")
        if self._managed_store or usage_locks.is_in_library(self.root):
            usage_locks.acquire_shared_lock(self.root, self._exit_stack)
        self._is_new_name = is_name and bool(self._request)

    @property
    def is_from_checkpoint(self) -> bool:
        return self._request is not None

    def close(self) -> None:
        self._exit_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _make_repair_request(self, corruption: StoreError) -> StoreRequest:
        """Request the commit and file that the corrupt store was converted from."""
        alias = LibraryEntry(self.root).aliases[0]
        if not alias.source:
            raise StoreError(
                f"{corruption}. Give the checkpoint that it came from, or run: flashstream rm "
                f"{self.root.name}"
            ) from corruption
        name = alias.hub_name._replace(tag=alias.source["asked_tag"])
        return StoreRequest(str(name), alias.quant, self._budget, alias.source["commit"])

    def prepare(self) -> None:
        if not self._managed_store or (self._managed_store.is_ready and not self._is_new_name):
            return
        if self._request:
            run_in_subprocess("jobs:prepare_store", self._request, self.root)
            self._is_new_name = False
            return
        try:
            run_in_subprocess("jobs:verify_store", self.root)
        except CorruptStoreError as corruption:
            try:
                request = self._make_repair_request(corruption)
                run_in_subprocess("jobs:prepare_store", request, self.root)
            except CheckpointError as error:
                raise StoreError(f"{corruption}, and it cannot be repaired now: {error}") from error

    def add_draft(self, model: str, verify: bool = False) -> None:
        """Copy a draft model into the store. With `verify`, check one that was never verified."""
        self.prepare()
        current_draft, name = read_manifest(self.root).get(DRAFT), parse_hub_name(model)
        if current_draft and name and not expand_user_path(model).exists():
            draft_sources = get_sources(current_draft.info)
            is_same = any(lookup.matches_source(source, name) for source in draft_sources)
            if is_same and (is_verified(current_draft.info) or not verify):
                return
            if is_same:
                full_name = name._replace(repo=current_draft.info["source"]["repo"])
                return run_in_subprocess("drafts:add_draft", self.root, str(full_name))
        draft: Path | str = expand_user_path(model) if is_store(expand_user_path(model)) else model
        if entry := find_library_entry(model):
            if current_draft and current_draft.key == entry.parts[WEIGHTS].key:
                return
            draft = entry.root
        run_in_subprocess("drafts:add_draft", self.root, draft)

    def invalidate(self) -> None:
        if self._managed_store:
            self._managed_store.invalidate()

    def run_with_repair[Result](
        self, function: Callable[[], Result], can_retry: Callable[[], bool] = lambda: True
    ) -> Result:
        """Call `function`. After a StoreError, repair the store and retry once if `can_retry()`."""
        self.prepare()
        try:
            return function()
        except StoreError as error:
            if not self._managed_store:
                raise
            self._managed_store.invalidate()
            if not can_retry():
                raise StoreError(f"{error}. The next run converts it again.") from error
        machine.release_startup_memory()  # the conversion needs the failed model's memory
        self.prepare()
        return function()


@contextmanager
def open_local_store(model: str, budget: int | None = None) -> Iterator[Path]:
    """Yield the directory of a store, for commands that never fetch a model."""
    with StoreHandle(model, budget=budget) as handle:
        if handle.is_from_checkpoint:
            handle.prepare()
        try:
            yield handle.root
        except StoreError:
            handle.invalidate()
            raise
