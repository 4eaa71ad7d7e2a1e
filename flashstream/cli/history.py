"""The input history of the terminal chat."""

import os
from contextlib import suppress

from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from flashstream.systems import machine
from flashstream.utils import cache_files
from flashstream.utils.files import write_atomically

MAX_HISTORY_BYTES = 256 << 10  # all of it is loaded, and counts against the budget


class _FilteredFileHistory(FileHistory):
    def store_string(self, string: str) -> None:
        """Skip a `string` that starts with a space, as shells do."""
        if not string.startswith(" "):
            with suppress(OSError):  # a full disk must not end the chat
                super().store_string(string)


def open_input_history() -> History:
    """Open a file that only this user can read. FLASHSTREAM_HISTORY=0 disables it."""
    path = machine.get_cache_directory() / "history"
    if os.environ.get("FLASHSTREAM_HISTORY") == "0":
        return InMemoryHistory()
    try:
        cache_files.create_directory(path.parent)
        content = b""
        if path.exists():
            with path.open("rb") as file:
                file.seek(max(path.stat().st_size - MAX_HISTORY_BYTES, 0))
                # Start at the first complete entry.
                content = b"".join(file.read().partition(b"\n# ")[1:])
        with write_atomically(path, durable=False, private=True) as file:
            file.write(content)
    except OSError:
        return InMemoryHistory()
    return _FilteredFileHistory(path)
