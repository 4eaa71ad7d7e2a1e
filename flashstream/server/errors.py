"""Errors with an HTTP status, in OpenAI's shape."""

from typing import Any

from flashstream.errors import ContextError, FlashStreamError, RequestError, StoreError

CLIENT_CLOSED_STATUS = 499  # only logged, since the client has disconnected
STATELESS_MESSAGE = "this server stores nothing, so send the whole conversation with each request"
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(RequestError):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message, param, code)
        self.status = status

    @classmethod
    def from_exception(cls, error: BaseException) -> "ApiError":
        """Convert an `error` that a request caused."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ContextError):
            # LiteLLM and LangChain detect an overflow by these words.
            message = f"the prompt is too long, and exceeds the available context size: {error}"
            return cls(message, code="context_length_exceeded")
        if isinstance(error, RequestError):
            return cls(str(error), error.param and error.param[:200], code=error.code)
        if isinstance(error, FlashStreamError) and not isinstance(error, StoreError):
            return cls(str(error))
        return cls(str(error) or type(error).__name__, status=500)

    @property
    def error_type(self) -> str:
        default = "server_error" if self.status >= 500 else "invalid_request_error"
        return _ERROR_TYPES.get(self.status, default)

    def to_json(self) -> dict[str, Any]:
        details = {"type": self.error_type, "param": self.param, "code": self.code}
        return {"error": {"message": str(self), **details}}
