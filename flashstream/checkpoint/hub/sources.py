"""Checkpoints on the Hub: streamed by range, fetched whole, or found in Hugging Face's cache."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from flashstream.checkpoint.formats.base import Checkpoint, compute_files_key
from flashstream.checkpoint.formats.files import SMALL_FILES
from flashstream.checkpoint.formats.weight_file import WeightFile
from flashstream.checkpoint.hub.fetcher import Fetcher
from flashstream.checkpoint.hub.hashing import is_hash, matches_hash
from flashstream.checkpoint.hub.journal import PullJournal
from flashstream.checkpoint.hub.remote_file import RemoteWeightFile
from flashstream.checkpoint.hub.repository import Repository, map_concurrently
from flashstream.checkpoint.hub.schedule import TableReads
from flashstream.checkpoint.hub.tracker import FetchTracker
from flashstream.checkpoint.source import CheckpointSource, WriteTracker, compute_checkpoint_key
from flashstream.checkpoint.table_planning import make_table_specs
from flashstream.checkpoint.table_specs import TableSpec
from flashstream.errors import CheckpointError
from flashstream.utils.files import get_free_disk_bytes, translate_write_errors
from flashstream.utils.progress import ProgressCallback, ignore_progress

MAX_WORKING_BYTES = 1 << 30
JOURNAL = "journal"


class _OnlineSource(CheckpointSource):
    def __init__(self, repository: Repository, name: str) -> None:
        super().__init__(repository.path, name)
        self._repository, self._remotes = repository, repository.remote_weights
        if all(remote.expected_hash for remote in self._remotes):
            self.file_hashes = {r.name: {"hash": str(r.expected_hash)} for r in self._remotes}

    def compute_keys(self, options: Any) -> list[str]:
        """Return first a key that is stable across commits that change only a README.

        The second key is that of a store made offline from Hugging Face's cache.
        """
        repository = self._repository
        etags = [(remote.name, remote.etag) for remote in self._remotes]
        small_paths = (repository.directory / name for name in SMALL_FILES)
        content_key = compute_files_key(small_paths, [], [repository.listing.repo, etags, options])
        cached_path = repository.find_complete_snapshot()
        offline_keys = [compute_checkpoint_key(cached_path, options)] if cached_path else []
        return [content_key, *offline_keys, *self.equivalent_keys]


class StreamingHubSource(_OnlineSource):
    """Safetensors or GGUF files, which are fetched by range while they are converted."""

    def __init__(self, repository: Repository, name: str, work_directory: Path) -> None:
        super().__init__(repository, name)
        self._journal = PullJournal(work_directory / JOURNAL)

        def open_file(index: int) -> RemoteWeightFile:
            path = repository.directory / self._remotes[index].name
            return RemoteWeightFile(path, self._remotes[index], index, self._journal)

        self._files = map_concurrently(open_file, range(len(self._remotes)))
        if self.file_hashes and repository.gguf:
            # The tokenizer and settings are read from it again when a store is updated.
            self.file_hashes[self._files[0].name]["header"] = self._files[0].header_hash
        self._fetcher = Fetcher(self._files, work_directory)
        # By the spec's id, which the reference to the spec keeps unique.
        self._table_reads: dict[int, tuple[TableSpec, TableReads]] = {}
        self._required_indices: set[int] = set()
        self.download_bytes = sum(file.size for file in self._files if not file.cached_path)
        self.working_bytes = min(self.download_bytes, MAX_WORKING_BYTES)

    def _open_file(self, path: Path) -> WeightFile:
        return self._fetcher.open_file(path)

    def _get_table_reads(self, spec: TableSpec) -> TableReads:
        if id(spec) not in self._table_reads:
            self._table_reads[id(spec)] = spec, TableReads(spec, self._fetcher.trace_source)
        return self._table_reads[id(spec)][1]

    def get_file_names(self, spec: TableSpec) -> set[str]:
        return {self._files[index].name for index in self._get_table_reads(spec).file_indices}

    def get_spooled_bytes(self) -> int:
        return sum(segment.nbytes for segment in self._fetcher.spool.get_paths())

    def record_table(self, spec: TableSpec, stamps: str) -> None:
        self._journal.record_table(stamps, self.get_file_names(spec))

    def can_resume_table(self, stamps: str) -> bool:
        return self._journal.has_table(stamps)

    def make_specs(self, checkpoint: Checkpoint, quant: str) -> list[TableSpec]:
        sampling = self._fetcher.trace_samples
        return make_table_specs(checkpoint.family, checkpoint.tensors, quant, sampling)

    def revise_specs(self, checkpoint: Checkpoint, quant: str) -> list[TableSpec] | None:
        sampling = partial(self._fetcher.read_samples, self._required_indices)
        specs = make_table_specs(checkpoint.family, checkpoint.tensors, quant, sampling)
        return specs if any(spec.is_adjusted for spec in specs) else None

    def start_writing(
        self, specs: list[TableSpec], pending: list[TableSpec], progress: ProgressCallback
    ) -> WriteTracker:
        self._table_reads.clear()  # they hold the progress of an earlier pass
        self._required_indices = self._fetcher.read_indices.union(
            (file.grid.file_index for file in self._files if file.name not in self.unchanged_files),
            *(self._get_table_reads(spec).file_indices for spec in specs),
        )
        required_files = [self._files[index] for index in sorted(self._required_indices)]
        for file in required_files:
            if not file.streamed_bytes:
                file.verify_local_copy(progress)
        if not any(file.streamed_bytes for file in required_files):
            return super().start_writing(specs, pending, progress)
        tracker = FetchTracker(
            self._fetcher, required_files, self._get_table_reads, specs, pending, progress
        )
        tracker.start(get_free_disk_bytes(self.path) + self.get_spooled_bytes() - MAX_WORKING_BYTES)
        return tracker

    def close(self) -> None:
        self._fetcher.spool.stop()
        self._journal.close()


class PickledHubSource(_OnlineSource):
    """A pytorch_model.bin cannot be read by range, so `open` downloads all of it."""

    def __init__(self, repository: Repository, name: str, progress: ProgressCallback) -> None:
        super().__init__(repository, name)
        self._progress = progress
        self._paths: dict[Path, Path] = {}  # of each verified file, by its path in the checkpoint
        uncached = (remote for remote in self._remotes if not remote.find_in_hub_cache())
        self.download_bytes = self.working_bytes = sum(remote.size for remote in uncached)
        for remote in self._remotes:
            (repository.directory / remote.name).touch()  # for the memory estimate

    def _open_file(self, path: Path) -> WeightFile:
        return WeightFile(self._paths[path])

    def open(self) -> Checkpoint:
        for remote in self._remotes:
            path, cached_path = self._repository.directory / remote.name, remote.find_in_hub_cache()
            if cached_path and remote.matches_file(cached_path, self._progress):
                self._paths[path] = cached_path
            else:
                with translate_write_errors(path):
                    self._repository.fetch_file(remote, self._progress)
                self._paths[path] = path
        return super().open()


class OfflineHubSource(CheckpointSource):
    """A snapshot in Hugging Face's cache, whose links are named for the Hub's hashes."""

    def __init__(self, repository: Repository, name: str) -> None:
        super().__init__(repository.path, name)
        self._directory, self._hashes = repository.directory, dict[str, str]()
        for file_name in (*repository.small_files, *repository.weight_names):
            with suppress(OSError):  # on Windows the cache may have copies in place of links
                if is_hash(blob_name := (self._directory / file_name).readlink().name):
                    self._hashes[file_name] = blob_name
        if self._hashes.keys() >= set(repository.weight_names):
            self.file_hashes = {n: {"hash": self._hashes[n]} for n in repository.weight_names}
        for file_name in repository.small_files:
            self._verify_file(file_name)

    def _verify_file(self, file_name: str, progress: ProgressCallback = ignore_progress) -> None:
        path, expected_hash = self._directory / file_name, self._hashes.pop(file_name, None)
        if expected_hash and not matches_hash(path, expected_hash, progress):
            raise CheckpointError(
                f"{path}, in Hugging Face's cache, does not match the Hub's hash: run the command "
                "again with the network, to fetch that file again."
            )

    def start_writing(
        self, specs: list[TableSpec], pending: list[TableSpec], progress: ProgressCallback
    ) -> WriteTracker:
        for file_name in list(self._hashes):
            self._verify_file(file_name, progress)
        return super().start_writing(specs, pending, progress)
