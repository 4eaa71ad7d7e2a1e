"""The source of a checkpoint's bytes. This one is local; `hub/sources.py` has the remote ones."""

import threading
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from flashstream.checkpoint.formats import files
from flashstream.checkpoint.formats.base import Checkpoint, compute_files_key
from flashstream.checkpoint.formats.transformers_checkpoint import TransformersCheckpoint
from flashstream.checkpoint.formats.weight_file import WeightFile
from flashstream.checkpoint.table_planning import make_table_specs
from flashstream.checkpoint.table_specs import TableSpec
from flashstream.checkpoint.tokenizer.tokenizer_files import COMPAT_FILES
from flashstream.errors import CheckpointError
from flashstream.utils.progress import ProgressCallback

type Batches = Iterator[np.ndarray]


def find_checkpoint(path: Path) -> Path:
    """Return the checkpoint directory or GGUF file that `path` denotes."""
    if path.is_file():
        if byte_split := files.find_byte_split_ggufs([path.name]):
            raise files.make_byte_split_error(byte_split[0], path.parent)
        if not files.is_gguf(path):
            raise CheckpointError(f"{path} is not a GGUF file; pass the checkpoint's directory")
        return path
    file_names = [child.name for child in path.iterdir()]
    ggufs = files.exclude_side_files(files.find_gguf_models(file_names))
    has_weights = any(Path(name).suffix in (".safetensors", ".bin") for name in file_names)
    if (path / "config.json").is_file() and (has_weights or not ggufs):
        return path
    if byte_split := files.find_byte_split_ggufs(file_names):
        raise files.make_byte_split_error(byte_split[0], path)
    if len(ggufs) == 1:
        return path / ggufs[0]
    if ggufs:
        raise CheckpointError(f"{path} holds several GGUF files; name one: {', '.join(ggufs)}")
    if (path / files.ADAPTER).exists():
        raise CheckpointError(f"{path} is an adapter; convert its base model, with --lora {path}")
    raise CheckpointError(f"{path} is not a checkpoint: it has no config.json and no GGUF file")


def compute_checkpoint_key(path: Path, options: Any) -> str:
    """Return a key that changes with `options` and with any input file under `path`."""
    if not path.is_dir():
        return compute_files_key([], files.list_split_files(path), options)
    small_paths = (path / name for name in files.SMALL_FILES)
    return compute_files_key(small_paths, files.list_weight_files(path), options)


class WriteTracker:
    """Tracks and reports the progress of threads that write the `pending` subset of `specs`."""

    def __init__(
        self, specs: list[TableSpec], pending: list[TableSpec], progress: ProgressCallback
    ) -> None:
        self.specs = list(pending)  # in the order in which to write them
        self._total_bytes = sum(spec.table.nbytes for spec in specs)
        self._written_bytes = self._total_bytes - sum(spec.table.nbytes for spec in pending)
        self._label, self._progress = "Resuming" if self._written_bytes else "Converting", progress
        self._lock, self._is_stopped = threading.Lock(), False

    def _report_progress(self) -> None:
        self._progress(self._label, self._written_bytes, self._total_bytes)

    def _count_batches(self, batches: Batches) -> Batches:
        for batch in batches:
            yield batch
            if self._is_stopped:
                raise InterruptedError
            with self._lock:
                self._written_bytes += batch.size
                self._report_progress()

    @contextmanager
    def track_table(self, spec: TableSpec, batches: Batches) -> Iterator[Batches]:
        """Enclose the writing of `spec`. Yield `batches`, counting each once it is consumed."""
        yield self._count_batches(batches)

    def wait_until_verified(self) -> None:
        """Raise CheckpointError unless every file that was read matches the Hub's hash."""

    def stop(self) -> None:
        """Make the threads that are still writing raise InterruptedError."""
        self._is_stopped = True


class CheckpointSource:
    """A checkpoint's directory, or a GGUF file."""

    download_bytes = 0  # of weights that are yet to be fetched
    working_bytes = 0  # the peak disk use of that download
    work_directory: Path | None = None  # where downloads are spooled
    offline_error: CheckpointError | None = None  # why Hugging Face's cache replaces the Hub
    hub_record: dict[str, Any] | None = None  # what a store records of a model from the Hub
    file_hashes: dict[str, dict[str, str]] | None = None  # the Hub's, that weight files must match
    equivalent_keys: Sequence[str] = ()  # of stores that are known to be from the same commit
    unchanged_files: Set[str] = frozenset()  # verified before, so fetched only if they are read

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name

    def _open_file(self, path: Path) -> WeightFile:
        return WeightFile(path)

    def open(self) -> Checkpoint:
        if self.path.is_dir():
            return TransformersCheckpoint(self.path, self._open_file)
        from flashstream.checkpoint.gguf.checkpoint import GgufCheckpoint

        return GgufCheckpoint(self.path, self._open_file)

    def compute_keys(self, options: Any) -> list[str]:
        """Return the keys that identify a store of this checkpoint. A new store gets the first."""
        return [compute_checkpoint_key(self.path, options), *self.equivalent_keys]

    def compute_library_keys(self, quant: str) -> list[str]:
        """Return keys for naming a library directory, which also cover every tokenizer file."""
        paths = files.list_unkeyed_files(self.path) if self.path.is_dir() else []
        paths += filter(Path.is_file, (self.path / name for name in COMPAT_FILES))
        keys = self.compute_keys(quant)
        return [compute_files_key(paths, [], key) for key in keys] if paths else keys

    def make_specs(self, checkpoint: Checkpoint, quant: str) -> list[TableSpec]:
        """Return the table specs, after every check that is possible before writing."""
        specs = make_table_specs(checkpoint.family, checkpoint.tensors, quant, nullcontext)
        views = (view for spec in specs for data in spec.inputs.values() for view in data.views)
        for view in {view.tensor: view for view in views}.values():
            view.check_first_row()
        return specs

    def revise_specs(self, checkpoint: Checkpoint, quant: str) -> list[TableSpec] | None:
        """After writing, return all specs if those with `is_adjusted` must be rewritten."""
        return None

    def start_writing(
        self, specs: list[TableSpec], pending: list[TableSpec], progress: ProgressCallback
    ) -> WriteTracker:
        """Prepare to write `pending`, the subset of `specs` that is not yet on disk."""
        return WriteTracker(specs, pending, progress)

    def get_file_names(self, spec: TableSpec) -> set[str]:
        """Return those of `file_hashes` that `spec` may read."""
        return set(self.file_hashes or ())

    def get_spooled_bytes(self) -> int:
        """Return the disk space that fetched weights take until they are converted."""
        return 0

    def record_table(self, spec: TableSpec, stamps: str) -> None:
        """Record that `spec` produced tables with `stamps`."""

    def can_resume_table(self, stamps: str) -> bool:
        """Whether tables that an earlier run wrote came from the bytes that this run verifies."""
        return True

    def close(self) -> None:
        """Stop any fetching."""
