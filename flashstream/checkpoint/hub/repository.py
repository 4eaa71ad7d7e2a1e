"""A repository at one commit, and a directory with its small files and its weights' headers."""

import glob
import os
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import huggingface_hub as hf

from flashstream.checkpoint.families import create_family
from flashstream.checkpoint.formats import files
from flashstream.checkpoint.hub import client, file_selection
from flashstream.checkpoint.hub.client import HubFile, RepositoryListing
from flashstream.checkpoint.hub.failures import translate_errors
from flashstream.errors import CheckpointError, HubError
from flashstream.utils.hub_names import HubName
from flashstream.utils.progress import ProgressCallback, ignore_progress

MAX_CONCURRENT_REQUESTS = 8


def map_concurrently[T, R](request: Callable[[T], R], arguments: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
        return list(pool.map(request, arguments))


def find_cached_snapshot(name: HubName) -> Path | None:
    """Return the snapshot of `name` in Hugging Face's cache, without using the network."""
    cache = client.get_cache_directory(name.repo)
    reference = cache / "refs" / (name.revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else name.revision
    return path if commit and (path := cache / "snapshots" / commit).is_dir() else None


class Repository:
    """The files that a name refers to: on the Hub or, if offline, in Hugging Face's cache."""

    def __init__(
        self, name: HubName, directory: Path, commit: str | None = None, online: bool = True
    ) -> None:
        """`commit`, if given, overrides the revision of `name`."""
        self.name, self.directory = name, directory
        self.offline_error: HubError | None = None  # why the Hub was not used
        pinned = name._replace(revision=commit or name.revision)
        try:
            if not online:
                raise HubError(f"{name} is not in Hugging Face's cache")
            self.listing = client.list_repository(pinned)
        except HubError as error:
            if not (snapshot := find_cached_snapshot(pinned)):
                raise
            paths = (path for path in snapshot.rglob("*") if path.is_file())
            sizes = {path.relative_to(snapshot).as_posix(): path.stat().st_size for path in paths}
            self.listing = RepositoryListing(name.repo, snapshot.name, sizes, {})
            self.directory, self.offline_error = snapshot, error
        self.ggufs = files.find_gguf_models(self.listing.sizes)

    def get_gguf_bytes(self, gguf: str) -> int:
        return sum(self.listing.sizes.get(part, 0) for part in file_selection.list_gguf_parts(gguf))

    @cached_property
    def gguf(self) -> str | None:
        """The selected GGUF file, or None for a transformers checkpoint."""
        if not self.name.tag and file_selection.has_checkpoint(self.name, self.listing.sizes):
            return None
        try:
            return file_selection.choose_gguf(self.name, self.listing.sizes)
        except CheckpointError as error:
            raise self.offline_error or error from None

    @property
    def path(self) -> Path:
        return self.directory / self.gguf if self.gguf else self.directory

    @property
    def small_files(self) -> list[str]:
        return [] if self.gguf else file_selection.select_small_files(self.listing.sizes)

    def _open_remote(self, file: str) -> HubFile:
        return HubFile(self.name, self.listing, file)

    def _make_mismatch_error(self, file: str) -> HubError:
        cause = f"{file} was corrupted in transit, and does not match the Hub's hash"
        return HubError(f"cannot fetch {self.name}, as {cause}: try again.")

    def fetch_file(self, remote: HubFile, progress: ProgressCallback = ignore_progress) -> None:
        """Download `remote`, resuming any partial copy, and verify it against the Hub's hash."""
        (path := self.directory / remote.name).parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and path.stat().st_size >= remote.size:
            if remote.matches_file(path):
                return
            path.unlink()
        with path.open("ab") as file:
            for chunk in remote.read(range(file.tell(), remote.size)):
                file.write(chunk)
                progress(f"Fetching {remote.name}", file.tell(), remote.size)
        if not remote.matches_file(path, progress):
            path.unlink()
            raise self._make_mismatch_error(remote.name)

    def _fetch_small_file(self, file: str) -> None:
        if self.listing.sizes[file] > files.MAX_JSON_BYTES:
            limit = files.MAX_JSON_BYTES >> 20
            raise CheckpointError(f"{file} of {self.name} is larger than the limit of {limit} MiB")
        remote = self._open_remote(file)
        if cached_path := remote.find_in_hub_cache():
            (self.directory / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(cached_path, self.directory / file)
        self.fetch_file(remote)

    @cached_property
    def weight_names(self) -> list[str]:
        """The weight files. Fetches the small files first, and rejects an unsupported family."""
        if self.gguf:
            required = file_selection.list_gguf_parts(self.gguf)
        else:
            map_concurrently(self._fetch_small_file, [] if self.offline_error else self.small_files)
            with_mtp = create_family(files.read_json(self.directory / "config.json")).may_have_mtp
            required, _ = files.select_weight_layout(self.directory, self.listing.sizes, with_mtp)
        missing = [file for file in required if file not in self.listing.sizes]
        if missing or not required:
            description = missing[0] if missing else "the weights that its index lists"
            raise self.offline_error or CheckpointError(f"{self.name.repo} lacks {description}")
        return required

    @cached_property
    def remote_weights(self) -> list[HubFile]:
        return map_concurrently(self._open_remote, self.weight_names)

    def find_complete_snapshot(self) -> Path | None:
        """Return the checkpoint's path in Hugging Face's cache, if all its files are there."""
        required = [*self.weight_names, *self.small_files]
        snapshot = find_cached_snapshot(HubName(self.listing.repo, revision=self.listing.commit))
        if snapshot and all(os.path.isfile(snapshot / file) for file in required):
            return snapshot / self.gguf if self.gguf else snapshot
        return None

    def download(self, file_names: list[str]) -> Path:
        """Download `file_names` into Hugging Face's cache, and return the snapshot directory.

        huggingface_hub compares only sizes, so the files are verified here against the Hub's
        hashes.
        """
        if self.offline_error:
            return self.directory
        repo, patterns = self.name.repo, list(map(glob.escape, file_names))
        with translate_errors(self.name):
            revision = self.name.revision
            snapshot = Path(hf.snapshot_download(repo, revision=revision, allow_patterns=patterns))
            for name in filter(self.listing.sizes.__contains__, file_names):
                remote = self._open_remote(name)
                if not remote.matches_file(snapshot / name):
                    hf.hf_hub_download(repo, name, revision=snapshot.name, force_download=True)
                    if not remote.matches_file(snapshot / name):
                        raise self._make_mismatch_error(name)
        return snapshot
