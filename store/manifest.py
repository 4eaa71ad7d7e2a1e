"""The manifest in a store's root zarr.json. A store holds exactly what its manifest lists."""

import hashlib
import json
import re
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flashstream.errors import StoreError
from flashstream.store.layouts import Table
from flashstream.utils.files import write_durably

FORMAT_VERSION = 4  # which only adds to the earlier ones
METADATA = "zarr.json"
PENDING = "flashstream.pending"
WEIGHTS, PREDICTORS, DRAFT = "weights", "predictors", "draft"


@dataclass(frozen=True)
class TableEntry:
    """The manifest's record of a written table."""

    table: Table
    path: str
    stamp: str  # a hash of its chunks' checksums, which the shard repeats
    metadata_hash: str  # a hash of its zarr.json


@dataclass
class StorePart:
    """Tables that are committed together, such as a model's weights."""

    directory: str
    key: str  # identifies the inputs that it was made from
    info: dict[str, Any]
    entries: dict[str, TableEntry]
    content_hash: str = ""  # of its values; reordering chunks does not change it

    @property
    def nbytes(self) -> int:
        return sum(entry.table.nbytes for entry in self.entries.values())


def compute_digest(value: Any) -> str:
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:32]


def _serialize_part(part: StorePart) -> dict[str, Any]:
    entries = {
        name: {
            "table": entry.table.to_fields(),
            "path": entry.path,
            "stamp": entry.stamp,
            "metadata": entry.metadata_hash,
        }
        for name, entry in part.entries.items()
    }
    header = {"folder": part.directory, "key": part.key, "info": part.info}
    return header | {"entries": entries, "content": part.content_hash}


def write_manifest(root: Path, parts: dict[str, StorePart]) -> None:
    body = {name: _serialize_part(part) for name, part in parts.items()}
    manifest = {"format": FORMAT_VERSION, "digest": compute_digest(body), "parts": body}
    group = {"zarr_format": 3, "node_type": "group", "attributes": {"flashstream": manifest}}
    write_durably(root / METADATA, json.dumps(group).encode())


def _parse_entry(fields: dict[str, Any]) -> TableEntry:
    if Path(fields["path"]).anchor or ".." in Path(fields["path"]).parts:
        raise ValueError(f"the table path {fields['path']!r} is outside the store")
    table = Table.from_fields(fields["table"])
    return TableEntry(table, fields["path"], fields["stamp"], fields["metadata"])


def _parse_part(fields: dict[str, Any]) -> StorePart:
    entries = {name: _parse_entry(entry) for name, entry in fields["entries"].items()}
    content_hash = fields.get("content", "")
    return StorePart(fields["folder"], fields["key"], fields["info"], entries, content_hash)


def _is_regular_file(path: Path) -> bool:
    """Unlike `Path.is_file`, this does not report an I/O error as a missing file."""
    try:
        return stat.S_ISREG(path.stat().st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def read_manifest(root: Path) -> dict[str, StorePart]:
    path = root / METADATA
    try:
        if not _is_regular_file(path):
            if (root / PENDING).exists():
                raise StoreError(
                    f"{path} is missing: the conversion did not finish. "
                    "Run the same convert command again to resume it."
                )
            raise StoreError(f"{root} is not a FlashStream store: {path} is missing")
        manifest = json.loads(path.read_bytes())["attributes"]["flashstream"]
        if manifest["format"] not in range(1, FORMAT_VERSION + 1):
            raise StoreError(
                f"{path} has format {manifest['format']}, and this FlashStream reads up to "
                f"{FORMAT_VERSION}. Upgrade FlashStream."
            )
        if compute_digest(manifest["parts"]) != manifest["digest"]:
            raise ValueError("its checksum does not match")
        return {name: _parse_part(fields) for name, fields in manifest["parts"].items()}
    except OSError as error:
        raise StoreError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise StoreError(f"{path} is corrupt or not a FlashStream manifest: {error}") from error


def read_pending(root: Path) -> dict[str, str]:
    """Return the "part", "key" and "folder" of an unfinished write, or {} if none is valid."""
    path = root / PENDING
    try:
        marker = json.loads(path.read_bytes()) if path.is_file() else {}
        pending = {name: marker[name] for name in ("part", "key", "folder")}
        return pending if re.fullmatch(r"[a-z]+(-\d+)?", pending["folder"]) else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}
