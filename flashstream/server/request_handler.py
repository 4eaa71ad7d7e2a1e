"""A request's life cycle in any protocol: admission, scheduling and the response."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from flashstream.chat.choice import Choice, ReplyDelta
from flashstream.server import footprint, limits
from flashstream.server.delta_queue import DeltaQueue
from flashstream.server.errors import CLIENT_CLOSED_STATUS, ApiError
from flashstream.server.memory_accountant import RequestReservation
from flashstream.server.preparation import PreparedRequest, RequestPreparer
from flashstream.server.protocols.writer import RequestParser
from flashstream.server.request_log import LogEntry
from flashstream.server.scheduler import ScheduledChoice, Scheduler
from flashstream.server.store_health import StoreHealth

GROWTH_BYTES = 64 << 10  # reserved ahead of a growing response
_DISCONNECT_MESSAGE = "the client has left"


def create_json_response(
    content: Any, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


async def _stream_events(
    deltas: AsyncIterator[ReplyDelta | None], prepared: PreparedRequest, entry: LogEntry
) -> AsyncIterator[str]:
    writer = prepared.writer
    entry.outcome = _DISCONNECT_MESSAGE  # replaced if the stream reaches its end
    for event in writer.write_start():
        yield event
    try:
        async for delta in deltas:
            for event in writer.write_delta(delta) if delta else [writer.write_keep_alive()]:
                yield event
        entry.outcome, final_events = prepared.group.summary, writer.write_end()
    except ApiError as error:
        entry.record_error(error)
        final_events = writer.write_error(error)
    for event in final_events:
        yield event


async def _collect_response(
    deltas: AsyncIterator[ReplyDelta | None], prepared: PreparedRequest, entry: LogEntry
) -> Response:
    replies = [ReplyDelta(index) for index in range(len(prepared.group.choices))]
    async for delta in deltas:
        if delta:
            replies[delta.index].extend(delta)
    for choice, reply in zip(prepared.group.choices, replies, strict=True):
        reply.reasoning, reply.content = choice.split_complete_reply(reply.reasoning, reply.content)
    entry.outcome = prepared.group.summary
    return create_json_response(prepared.writer.build_response(replies))


class RequestHandler:
    def __init__(self, preparer: RequestPreparer, scheduler: Scheduler) -> None:
        self._preparer, self._scheduler, self._accountant = preparer, scheduler, preparer.accountant
        self.model_name, self.context = preparer.model_name, preparer.model.context
        self.store_health = StoreHealth(preparer.model.decoder.weights.reader, scheduler)
        self._preparing_count = 0
        self._disconnect_watchers: dict[DeltaQueue, asyncio.Task[None]] = {}
        self._shutdown_error: ApiError | None = None

    @property
    def running_count(self) -> int:
        return len(self._scheduler.running)

    @property
    def waiting_count(self) -> int:
        return sum(not job.queue.is_disconnected for job in self._scheduler.waiting.copy())

    def _require_queue_capacity(self, choice_count: int) -> None:
        if self._shutdown_error:
            raise self._shutdown_error
        queued_count = self._preparing_count + self.running_count + self.waiting_count
        if queued_count + choice_count > self._scheduler.parallel + limits.MAX_QUEUED_CHOICES:
            raise ApiError("the queue is full; try again shortly", status=429, code="queue_full")

    @contextmanager
    def _admit_request(self) -> Iterator[None]:
        """Count a request as one queued choice while its body is processed."""
        self._require_queue_capacity(1)
        self._preparing_count += 1
        try:
            yield
        finally:
            self._preparing_count -= 1

    def _submit_choices(
        self, request: Request, choices: list[Choice], reservation: RequestReservation
    ) -> DeltaQueue:
        queue = DeltaQueue(len(choices), self._scheduler.wake)

        async def wait_for_disconnect() -> None:
            try:
                # This message also arrives once the response is complete.
                while (await request.receive())["type"] != "http.disconnect":
                    pass
            finally:
                queue.close(ApiError(_DISCONNECT_MESSAGE, status=CLIENT_CLOSED_STATUS))
                del self._disconnect_watchers[queue]
                self._accountant.release(reservation)

        self._disconnect_watchers[queue] = asyncio.create_task(wait_for_disconnect())
        self._scheduler.submit([ScheduledChoice(choice, queue) for choice in choices])
        return queue

    async def _iterate_deltas(
        self, queue: DeltaQueue, prepared: PreparedRequest, reservation: RequestReservation
    ) -> AsyncIterator[ReplyDelta | None]:
        """Grow `reservation` with what each delta leaves in memory until the request ends."""
        retained_bytes, reserved_bytes = prepared.nbytes + footprint.SEND_BUFFER_BYTES, 0
        async for delta in queue.iterate_deltas(prepared.writer.get_keep_alive_interval):
            if delta:
                retained_bytes += footprint.estimate_retained_bytes(delta, prepared.is_streamed)
                if retained_bytes > reserved_bytes:
                    reserved_bytes = retained_bytes + GROWTH_BYTES
                    await self._accountant.reserve(reservation, reserved_bytes)
            yield delta

    async def handle_request(self, parser: RequestParser, request: Request) -> Response:
        reservation, entry = RequestReservation(), request.scope["entry"]
        try:
            with self._admit_request():
                prepare = partial(self._preparer.prepare_request, parser)
                prepared = await self._preparer.process_body(prepare, request, reservation)
            self._require_queue_capacity(len(prepared.group.choices))
        except BaseException:
            self._accountant.release(reservation)
            raise
        queue = self._submit_choices(request, prepared.group.choices, reservation)
        deltas = self._iterate_deltas(queue, prepared, reservation)
        if not prepared.is_streamed:
            return await _collect_response(deltas, prepared, entry)
        events, headers = _stream_events(deltas, prepared, entry), {"Cache-Control": "no-cache"}
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")

    async def count_tokens(self, parser: RequestParser, request: Request) -> int:
        reservation, count = RequestReservation(), partial(self._preparer.count_tokens, parser)
        try:
            with self._admit_request():
                return await self._preparer.process_body(count, request, reservation)
        finally:
            self._accountant.release(reservation)

    def abort_requests(self) -> None:
        """End every open response with a 503 error, and reject new requests."""
        error = ApiError("the server is shutting down", status=503, code="shutting_down")
        self._shutdown_error = error
        for queue in self._disconnect_watchers:
            queue.close(error)
