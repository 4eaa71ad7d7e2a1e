"""From a request's body to its choices. Each step reserves its memory before it allocates."""

import asyncio
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from fastapi import Request
from starlette.requests import ClientDisconnect

from flashstream.chat.choice import Choice
from flashstream.chat.schemas.dispatch import RequestDispatcher
from flashstream.chat.schemas.openai_request import ChatRequest, OpenAiRequest, TranslatedRequest
from flashstream.errors import ContextError, FlashStreamError, RequestError
from flashstream.planning.reservations import estimate_tokenization_bytes
from flashstream.server import footprint, limits
from flashstream.server.errors import ApiError
from flashstream.server.memory_accountant import MemoryAccountant, RequestReservation
from flashstream.server.protocols.writer import (
    ChoiceGroup,
    ParsedRequest,
    RequestParser,
    ResponseWriter,
)
from flashstream.server.request_body import MediaFilter
from flashstream.systems import machine
from flashstream.utils.sizes import format_size

LARGE_BODY_BYTES = 128 << 10


@dataclass(frozen=True)
class PreparedRequest:
    """What remains of a request once its prompts are tokenized."""

    group: ChoiceGroup
    writer: ResponseWriter
    is_streamed: bool
    nbytes: int  # retained until the request ends


@contextmanager
def _report_client_fields(request: OpenAiRequest) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if error.param and isinstance(request, TranslatedRequest):
            error.param = request.field_names.get(error.param, error.param)
        raise


class RequestPreparer:
    def __init__(
        self, model_name: str, dispatcher: RequestDispatcher, accountant: MemoryAccountant
    ) -> None:
        self.model_name, self.model = model_name, dispatcher.pipeline.model
        self._dispatcher, self.accountant = dispatcher, accountant
        self._executor = ThreadPoolExecutor(1)  # one body at a time bounds the memory

    def _check_body_size(self, retained_bytes: int, received_bytes: int) -> None:
        if received_bytes > limits.MAX_RECEIVED_BYTES:
            limit = format_size(limits.MAX_RECEIVED_BYTES)
            raise ApiError(f"the body is larger than the limit of {limit}", status=413)
        if retained_bytes > (max_bytes := limits.get_max_body_bytes(self.model.context)):
            # As an overflow, so that a client shortens its history and does not send it again.
            overflow = ContextError(
                f"the body has more than {max_bytes:,} bytes without its images and files, and "
                f"this model's maximum context length is {self.model.context} tokens"
            )
            error = ApiError.from_exception(overflow)
            error.status = 413
            raise error

    def _check_logprob_count(self, request: OpenAiRequest, choices: list[Choice]) -> None:
        if request.top_logprob_count is None:
            return
        token_count = 0
        for sequence in (choice.sequence for choice in choices):
            token_count += len(sequence.history) if sequence.is_scoring else 0
            token_count += 0 if request.stream else sequence.remaining_token_count
        count = token_count * (request.top_logprob_count + 1)
        if count > (max_count := limits.get_max_logprob_count(self.model.context)):
            raise ApiError(
                f"the response could hold {count:,} log-probabilities, and the limit is "
                f"{max_count:,}; lower max_tokens or logprobs, or stream",
                "logprobs",
            )

    async def _receive_body(self, request: Request, reservation: RequestReservation) -> bytes:
        media_filter, received_bytes = MediaFilter(limits.get_max_body_bytes(self.model.context)), 0
        self._check_body_size(0, int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(limits.BODY_TIMEOUT_S) as timeout:
                async for chunk in request.stream():
                    received_bytes += len(chunk)
                    buffered_bytes = media_filter.buffered_bytes + len(chunk)
                    buffered_bytes += min(received_bytes, footprint.RECEIVE_BUFFER_BYTES)
                    nbytes = footprint.REQUEST_BYTES + 2 * buffered_bytes
                    # Waiting for memory does not count against the client's timeout.
                    deadline, wait_start = timeout.when() or 0, time.monotonic()
                    timeout.reschedule(None)
                    await self.accountant.reserve(reservation, nbytes)
                    timeout.reschedule(deadline + time.monotonic() - wait_start)
                    media_filter.feed(chunk)
                    self._check_body_size(len(media_filter.body), received_bytes)
        except (TimeoutError, ClientDisconnect):
            error_message = f"the request body was not received within {limits.BODY_TIMEOUT_S} s"
            raise ApiError(error_message, status=408) from None
        return bytes(media_filter.body)

    def _parse_body(
        self, parser: RequestParser, body: bytes, reservation: RequestReservation, max_tokens: int
    ) -> tuple[ParsedRequest, int]:
        """Also return the bytes that outlast the parsing."""
        object_bytes = footprint.estimate_json_object_bytes(body)
        nbytes = footprint.REQUEST_BYTES + parser.copy_count * object_bytes
        nbytes += estimate_tokenization_bytes(len(body), 0)
        self.accountant.reserve_blocking(reservation, nbytes)
        parsed = parser.parse(body)
        token_count = footprint.estimate_max_prompt_tokens(parsed.request, len(body), max_tokens)
        nbytes += footprint.estimate_prompt_bytes(token_count, parsed.request.n)
        self.accountant.reserve_blocking(reservation, nbytes)
        return parsed, footprint.REQUEST_BYTES + object_bytes

    def count_tokens(
        self, parser: RequestParser, body: bytes, reservation: RequestReservation
    ) -> int:
        max_tokens = max(len(body), self.model.context)
        (request, _), _ = self._parse_body(parser, body, reservation, max_tokens)
        assert isinstance(request, ChatRequest)
        with _report_client_fields(request):
            return self._dispatcher.count_prompt_tokens(request, max_tokens)

    def prepare_request(
        self, parser: RequestParser, body: bytes, reservation: RequestReservation
    ) -> PreparedRequest:
        parsed, nbytes = self._parse_body(parser, body, reservation, self.model.context)
        with _report_client_fields(request := parsed.request):
            choices = self._dispatcher.start_request(request)
        self._check_logprob_count(request, choices)
        group = ChoiceGroup(self.model_name, self.model.text, choices, request.n)
        nbytes += footprint.estimate_prompt_bytes(group.prompt_tokens, request.n)
        nbytes += footprint.estimate_echo_bytes(choices, request.top_logprob_count or 0)
        nbytes += 4 * len(body)  # tools and echoed text
        return PreparedRequest(group, parsed.create_writer(group), request.stream, nbytes)

    async def process_body[T](
        self,
        process: Callable[[bytes, RequestReservation], T],
        request: Request,
        reservation: RequestReservation,
    ) -> T:
        """Receive the body, and run `process` on it in the worker thread."""
        body = await self._receive_body(request, reservation)

        def process_and_release() -> T:
            """Shrink the reservation before the thread takes the next body."""
            retained_bytes = footprint.REQUEST_BYTES + len(body)
            try:
                if isinstance(result := process(body, reservation), PreparedRequest):
                    retained_bytes = result.nbytes
                return result
            except FlashStreamError as error:
                traceback.clear_frames(error.__traceback__)
                raise
            finally:
                if len(body) > LARGE_BODY_BYTES:
                    machine.release_free_heap()
                self.accountant.reserve_blocking(reservation, retained_bytes)

        result = await asyncio.wrap_future(self._executor.submit(process_and_release))
        self.accountant.schedule_release()
        return result
