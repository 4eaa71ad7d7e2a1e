"""The journal from which an interrupted job resumes."""

import json
from pathlib import Path
from typing import Any

from flashstream.errors import FlashStreamError
from flashstream.utils.files import write_durably


class ResumeJournal:
    """Named JSON values that are updated atomically.

    The caller holds the lock of its directory, and syncs a file before an entry refers to it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._entries: dict[str, Any] = {**json.loads(path.read_bytes())}
        except FileNotFoundError:
            self._entries = {}
        except (ValueError, TypeError):
            raise FlashStreamError(
                f"{path} is corrupt, so this run cannot resume; delete it to start again"
            ) from None

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Any:
        return self._entries[name]

    def get(self, name: str, default: Any) -> Any:
        return self._entries.get(name, default)

    def update(self, **new_entries: Any) -> None:
        entries = self._entries | new_entries
        write_durably(self._path, json.dumps(entries).encode())
        self._entries = entries

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)
        self._entries = {}
