"""The interface of a protocol: a request parser and a response writer."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from flashstream.chat.choice import Choice, ReplyDelta
from flashstream.chat.schemas.openai_request import OpenAiRequest
from flashstream.server import limits
from flashstream.server.errors import ApiError
from flashstream.text.codec import TextCodec

Json = dict[str, Any]


def create_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@dataclass(frozen=True)
class ChoiceGroup:
    """The choices that answer one request, and the model that they come from."""

    model_name: str
    codec: TextCodec
    choices: list[Choice]
    choices_per_prompt: int

    @property
    def prompt_tokens(self) -> int:
        return sum(choice.sequence.stats.prompt_tokens for choice in self._first_choices)

    @property
    def reused_tokens(self) -> int:
        return sum(choice.sequence.stats.reused_tokens for choice in self._first_choices)

    @property
    def new_tokens(self) -> int:
        return sum(choice.token_count for choice in self.choices)

    @property
    def summary(self) -> str:
        """The outcome for the request log."""
        return (
            f"prompt {self.prompt_tokens} ({self.reused_tokens} reused), "
            f"answer {self.new_tokens} at {self.choices[0].sequence.stats.decode_tok_s:.1f} tok/s"
        )

    @property
    def _first_choices(self) -> list[Choice]:
        return self.choices[:: self.choices_per_prompt]


class ResponseWriter(ABC):
    """Writes one response: with `build_response`, or as server-sent events with `write_*`."""

    @abstractmethod
    def build_response(self, replies: list[ReplyDelta]) -> Json:
        """Return the body for `replies`, which has all of each choice's deltas merged into one."""

    def write_start(self) -> Iterator[str]:
        return iter(())

    @abstractmethod
    def write_delta(self, delta: ReplyDelta) -> Iterator[str]: ...

    def get_keep_alive_interval(self) -> float:
        """Return the seconds of silence after which `write_keep_alive` is called."""
        return limits.KEEP_ALIVE_INTERVAL_S

    def write_keep_alive(self) -> str:
        return ": working\n\n"

    @abstractmethod
    def write_end(self) -> Iterator[str]: ...

    @abstractmethod
    def write_error(self, error: ApiError) -> Iterator[str]:
        """End the stream with `error`, instead of `write_end`."""


class ParsedRequest(NamedTuple):
    request: OpenAiRequest
    create_writer: Callable[[ChoiceGroup], ResponseWriter]


class RequestParser(NamedTuple):
    parse: Callable[[bytes], ParsedRequest]
    copy_count: int = 1  # of the request's objects during parsing; a conversion adds one
