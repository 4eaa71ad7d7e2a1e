"""Resolve a path or a Hub name to a checkpoint."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flashstream.checkpoint.formats import files
from flashstream.checkpoint.formats.base import Checkpoint
from flashstream.checkpoint.source import CheckpointSource, find_checkpoint
from flashstream.errors import CheckpointError
from flashstream.utils.hub_names import HubName, parse_hub_name
from flashstream.utils.paths import expand_user_path
from flashstream.utils.progress import ProgressCallback, ignore_progress


def resolve_hub_name(model: str) -> HubName | None:
    """Parse `model` as a Hub name, or return None if it is an existing path."""
    if expand_user_path(model).exists():
        return None
    if not (name := parse_hub_name(model)):
        raise CheckpointError(f"{model}: no such file or directory")
    return name


def make_local_source(model: str) -> CheckpointSource:
    name = Path(model).absolute().name.removesuffix(".gguf")
    return CheckpointSource(find_checkpoint(expand_user_path(model)), name)


@contextmanager
def open_source(
    model: str | CheckpointSource, progress: ProgressCallback = ignore_progress, role: str = "model"
) -> Iterator[CheckpointSource]:
    """Open `model` for conversion. For a Hub model, no weights are fetched yet."""
    if isinstance(model, CheckpointSource):
        yield model
    elif name := resolve_hub_name(model):
        from flashstream.checkpoint.hub.workspace import open_pull

        with open_pull(name, progress, role) as source:
            yield source
    else:
        yield make_local_source(model)


def locate_checkpoint(model: str) -> Path:
    """Return the directory or GGUF file of `model`, downloading it to Hugging Face's cache."""
    if not (name := resolve_hub_name(model)):
        return find_checkpoint(expand_user_path(model))
    from flashstream.checkpoint.hub.repository import Repository

    with tempfile.TemporaryDirectory() as directory:
        repository = Repository(name, Path(directory))
        snapshot = repository.download([*repository.weight_names, *repository.small_files])
        return snapshot / repository.gguf if repository.gguf else snapshot


def open_checkpoint(model: str) -> Checkpoint:
    """Open `model` with all of its files on disk."""
    return CheckpointSource(locate_checkpoint(model), model).open()


def locate_adapter(adapter: str) -> Path:
    path = expand_user_path(adapter)
    if name := resolve_hub_name(adapter):
        from flashstream.checkpoint.hub.repository import Repository

        repository = Repository(name, path)
        weights = [file for file in files.ADAPTER_WEIGHTS if file in repository.listing.sizes]
        path = repository.download([files.ADAPTER, *weights[:1]])
    if not (path / files.ADAPTER).is_file():
        raise CheckpointError(f"{adapter} is not a PEFT adapter: it has no {files.ADAPTER}")
    return path
