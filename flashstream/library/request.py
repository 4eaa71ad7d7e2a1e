from pathlib import Path
from typing import NamedTuple


class StoreRequest(NamedTuple):
    """Identifies the store that the library should provide."""

    model: str  # a checkpoint's path, or a name on the Hub
    quant: str
    budget: int | None  # if the user gave one
    commit: str | None = None  # in place of the name's revision


class StoreLocation(NamedTuple):
    """The directory of a requested store, which may not exist yet."""

    root: Path
    converter_revision: int
