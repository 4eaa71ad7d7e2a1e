"""The interface that conversion requires of a checkpoint in any format."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flashstream.checkpoint.families import Family
from flashstream.checkpoint.formats.tensor_index import TensorIndex
from flashstream.store.manifest import compute_digest

_SAMPLE_COUNT, _SAMPLE_BYTES = 64, 4096
_KEY_VERSION = 1  # a key identifies a source; incrementing this makes every store need --force
CONVERTER_REVISION = 4  # increment if the same files give another store, to update cached ones


def compute_files_key(small: Iterable[Path], large: Iterable[Path], options: Any) -> str:
    """Hash `options`, the `small` files, and the size, mtime and samples of the `large` ones."""
    hasher = hashlib.sha256()
    for path in filter(Path.is_file, small):
        hasher.update(path.name.encode() + path.read_bytes())
    for path in filter(Path.is_file, large):
        status = path.stat()
        description = f"{path.name} {status.st_size} {status.st_mtime_ns}"
        hasher.update(description.encode(errors="replace"))
        with path.open("rb", buffering=0) as file:
            for sample in range(_SAMPLE_COUNT):
                file.seek(status.st_size * sample // _SAMPLE_COUNT)
                hasher.update(file.read(_SAMPLE_BYTES))
    return compute_digest([_KEY_VERSION, hasher.hexdigest(), options])


class Checkpoint:
    path: Path
    config: dict[str, Any]  # in the schema of config.json
    family: Family
    tensors: TensorIndex
    skipped: list[str]  # submodels and tensors that are not converted
    quant_scheme: str | None = None  # the quantisation that the files already have

    def read_text_setup(self) -> tuple[bytes | None, dict[str, Any]]:
        """Return the tokenizer as JSON, or None, and the store's `text` metadata."""
        raise NotImplementedError

    def check_unused_tensors(self) -> None:
        """Reject the tensors that the family did not use, or add them to `skipped`."""
