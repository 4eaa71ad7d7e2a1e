"""Expand user-supplied paths, and build names that are valid on every operating system."""

import ntpath
import os
import re
import sys
from pathlib import Path

from flashstream.errors import FlashStreamError

# Windows rejects directory paths over 247 characters, and a store's files add up to about 130.
_MAX_PLAIN_PATH_LENGTH = 247 - 130
_MAX_LABEL_LENGTH = 80


def to_extended_path(absolute_path: str) -> str:
    """Return the extended-length form of a Windows path, which has no 260-character limit."""
    if absolute_path.startswith(("\\\\?\\", "\\\\.\\")):
        return absolute_path
    if absolute_path.startswith("\\\\"):
        return f"\\\\?\\UNC{absolute_path[1:]}"
    return f"\\\\?\\{absolute_path}"


def expand_user_path(name: str | os.PathLike[str]) -> Path:
    """Expand `~`, which PowerShell and cmd do not, and extend a long Windows path."""
    path = Path(os.path.expanduser(name))
    if sys.platform == "win32" and len(absolute := os.path.abspath(path)) > _MAX_PLAIN_PATH_LENGTH:
        return Path(to_extended_path(absolute))
    return path


def check_directory_name(path: Path) -> None:
    """Reject a `path` that Windows reserves: `a:b` is a file stream, and `nul` a device."""
    if sys.platform == "win32" and ntpath.isreserved(path):
        raise FlashStreamError(
            f'Windows does not allow {path} as a directory: a name cannot contain <>:"|?*, end '
            "in a dot or a space, or be a device name, such as CON or NUL"
        )


def make_directory_label(name: str) -> str:
    """Convert the last component of `name` to a portable prefix for a directory name."""
    label = re.sub(r"[^\w.-]", "_", Path(name).absolute().name)[:_MAX_LABEL_LENGTH]
    return f"_{label}" if sys.platform == "win32" and ntpath.isreserved(label) else label
