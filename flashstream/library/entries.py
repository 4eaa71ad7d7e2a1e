"""The stores in the library, and their names. None of this uses the network."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from flashstream.checkpoint.provenance import SourceRecord, get_sources
from flashstream.errors import StoreError
from flashstream.store.manifest import METADATA, WEIGHTS, StorePart, read_manifest
from flashstream.systems import machine
from flashstream.utils import cache_files
from flashstream.utils.files import APPLE_DOUBLE_PREFIX, get_directory_bytes
from flashstream.utils.hub_names import QUANTS, HubName

DEFAULT_QUANT = "q8"
KEY_DIGITS = 16  # of the conversion key, at the end of a directory's name
STORE_NAME_FILE = "store"  # in a pull's work directory; it names the store's directory
UNAVAILABLE = "unavailable"
_DIRECTORY_PATTERN = re.compile(rf"(.*)-[0-9a-f]{{{KEY_DIGITS}}}")


class Alias(NamedTuple):
    """One of the names of a store."""

    entry: "LibraryEntry"
    hub_name: HubName  # for a store that is not from the Hub, as much as is known
    quant: str
    source: SourceRecord | None

    @property
    def name(self) -> str:
        """The name that `list` shows."""
        name = self.hub_name
        is_implied = name.tag or self.quant == DEFAULT_QUANT
        return str(name if is_implied else name._replace(tag=self.quant))

    @property
    def is_superseded(self) -> bool:
        """Whether a newer store took over the name while this one was in use."""
        return bool(self.source and self.source.get("superseded"))


def get_staging_root(root: Path) -> Path:
    """Return where the replacement of a corrupt store is written."""
    return root.with_name(f"{root.name}.replacement")


def require_available(path: Path) -> None:
    """Raise StoreError if `path` lies behind a dangling link, as to a drive that is absent."""
    for link in (path, *path.parents):
        if link.is_symlink() and not link.exists():
            raise StoreError(
                f"{link} is unavailable, as its target {link.readlink()} is missing; "
                "connect its drive, or delete the link"
            )


def _list_work_directories() -> list[tuple[Path, str]]:
    """Return each unfinished pull's directory, with the name of its store's directory."""
    markers = machine.get_downloads_directory().glob(f"*/{STORE_NAME_FILE}")
    return [
        (path.parent, os.fsdecode(cache_files.read_cache_file(path) or b"")) for path in markers
    ]


@dataclass(frozen=True)
class LibraryEntry:
    root: Path

    @cached_property
    def parts(self) -> dict[str, StorePart]:
        """Empty if the store is unfinished or its manifest is corrupt."""
        try:
            parts = read_manifest(self.root)
        except StoreError:
            return {}
        return parts if WEIGHTS in parts else {}

    @property
    def info(self) -> dict[str, Any]:
        return self.parts[WEIGHTS].info if self.parts else {}

    @property
    def error_state(self) -> str | None:
        if self.parts:
            return None
        if self.root.is_symlink() and not self.root.exists():
            return UNAVAILABLE
        return "unreadable" if (self.root / METADATA).exists() else "unfinished"

    @property
    def source(self) -> SourceRecord | None:
        """The provenance of a model from the Hub."""
        return self.info.get("source")

    @property
    def lacks_provenance(self) -> bool:
        """Release 0.2 recorded neither a model's owner, nor whether it came from the Hub."""
        return bool(self.parts) and "source" not in self.info

    @property
    def label(self) -> str:
        match = _DIRECTORY_PATTERN.fullmatch(self.root.name)
        return match[1] if match else self.root.name

    @property
    def aliases(self) -> list[Alias]:
        if sources := get_sources(self.info):
            return [
                Alias(self, HubName(s["repo"], s["tag"], s["revision"]), s["quant"], s)
                for s in sources
            ]
        quant = self.info["quant"] if self.info.get("quant") in QUANTS else DEFAULT_QUANT
        return [Alias(self, HubName(*self.info.get("name", self.label).split(":", 1)), quant, None)]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(alias.name for alias in self.aliases))

    def get_temporary_directories(self) -> list[Path]:
        """Return those that an unfinished pull or repair of this store has left."""
        pulls = [path for path, name in _list_work_directories() if name == self.root.name]
        return [*pulls, *filter(Path.exists, [get_staging_root(self.root)])]

    def measure_disk_bytes(self) -> int:
        return sum(map(get_directory_bytes, [self.root, *self.get_temporary_directories()]))


def list_entries() -> list[LibraryEntry]:
    require_available(directory := machine.get_stores_directory())
    names = {path.name for path in directory.glob("*") if path.is_dir() or path.is_symlink()}
    names.update(name for _, name in _list_work_directories())  # their stores may not exist yet
    names = {name for name in names if not name.startswith(APPLE_DOUBLE_PREFIX)}
    return [LibraryEntry(directory / n) for n in sorted(names) if _DIRECTORY_PATTERN.fullmatch(n)]
