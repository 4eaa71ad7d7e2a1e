"""Files whose reads bypass the page cache, which would be RAM outside the budget."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from flashstream.errors import StoreError
from flashstream.store.uncached.base import UncachedFile
from flashstream.systems import system


def open_uncached(path: Path) -> UncachedFile:
    if sys.platform == "win32":
        from flashstream.store.uncached.windows import WindowsFile

        return WindowsFile(path)
    from flashstream.store.uncached.posix import LinuxFile, MacFile

    return MacFile(path) if sys.platform == "darwin" else LinuxFile(path)


def open_files(paths: Sequence[Path]) -> dict[Path, UncachedFile]:
    """Open all of `paths`, which the caller closes, or raise `StoreError` and leave none open."""
    system.raise_open_file_limit(len(paths))
    files: dict[Path, UncachedFile] = {}
    with ExitStack() as opened:
        for path in dict.fromkeys(paths):
            try:
                files[path] = opened.enter_context(closing(open_uncached(path)))
            except OSError as error:
                raise StoreError(f"cannot read {path}: {error.strerror}") from error
        opened.pop_all()
    return files
