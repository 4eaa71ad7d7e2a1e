class FlashStreamError(Exception):
    """An error that the user can act on. The message names its cause."""


class StoreError(FlashStreamError):
    """A store is missing, incomplete or corrupt, or cannot be read or written."""


class UnsupportedError(FlashStreamError):
    """A backend cannot run a model."""


class CheckpointError(FlashStreamError):
    """A checkpoint is missing, corrupt or unsupported."""


class HubError(CheckpointError):
    """Hugging Face is unreachable, or returned an invalid response. A retry may succeed."""


class BudgetError(FlashStreamError):
    """The memory budget is too small. `minimum` is the smallest that works, in bytes."""

    def __init__(self, message: str, minimum: int = 0) -> None:
        super().__init__(message)
        self.minimum = minimum


class ContextError(FlashStreamError):
    """The tokens do not fit in the context."""


class RequestError(FlashStreamError):
    """A request is invalid. `param` names the offending field; `code` is OpenAI's error code."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code
