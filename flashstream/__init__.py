"""Run language models larger than RAM by streaming their weights from SSD."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flashstream.errors import (
    BudgetError,
    CheckpointError,
    ContextError,
    FlashStreamError,
    StoreError,
)

if TYPE_CHECKING:
    from flashstream.api import Answer, Model, load

__all__ = [
    "Answer",
    "BudgetError",
    "CheckpointError",
    "ContextError",
    "FlashStreamError",
    "Model",
    "StoreError",
    "load",
]


def __getattr__(name: str) -> Any:
    # Imported on first use: the compiler and the converter share the budget, and need none of it.
    if name in __all__:
        return getattr(import_module("flashstream.api"), name)
    raise AttributeError(f"module 'flashstream' has no attribute {name!r}")
