"""A forked child inherits a model's memory, but not its threads, reads in flight or GPU."""

import os
from collections.abc import Callable

from flashstream.errors import FlashStreamError


class ForkGuard:
    """Records the process that loaded a model, to detect its use in a forked child."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_owner_process(self) -> bool:
        return os.getpid() == self._pid

    def require_owner_process(self) -> None:
        if not self.is_owner_process:
            raise FlashStreamError(
                "this model was loaded before the process forked, and its threads and reads stayed "
                "with the parent; load it again in the child"
            )

    def run_if_owner(self, action: Callable[[], object]) -> None:
        """Skip `action` in a child, where it could deadlock or write the parent's files."""
        if self.is_owner_process:
            action()
