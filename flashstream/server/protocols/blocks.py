"""A reply as consecutive content blocks, which the Responses and Messages APIs require."""

import json
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from flashstream.chat.choice import ReplyDelta, create_call_id
from flashstream.server.protocols.writer import ChoiceGroup, Json, ResponseWriter


class BlockKind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


@dataclass
class ContentBlock:
    kind: BlockKind
    index: int
    name: str = ""  # of the tool that it calls
    id: str = field(default_factory=create_call_id)
    text_deltas: list[str] = field(default_factory=list)
    is_complete: bool = True  # False for a call before its final delta, and if truncated

    @property
    def text(self) -> str:
        return "".join(self.text_deltas)


class BlockWriter(ResponseWriter):
    """Writes one choice. A subclass formats the events of a block, and the complete response."""

    def __init__(self, group: ChoiceGroup) -> None:
        self._group, (self._choice,) = group, group.choices
        self._blocks: list[ContentBlock] = []
        self._open_block: ContentBlock | None = None
        self._call_index = -1
        self._pending_texts: list[tuple[BlockKind, str]] = []
        self._finish_reason: str | None = None

    @abstractmethod
    def _start_block(self, block: ContentBlock) -> Iterator[Json]: ...

    @abstractmethod
    def _extend_block(self, block: ContentBlock, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _end_block(self, block: ContentBlock) -> Iterator[Json]: ...

    @abstractmethod
    def _build_response(self) -> Json:
        """Return the response's current state."""

    def _serialize_event(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

    def _close_block(self) -> Iterator[Json]:
        block, self._open_block = self._open_block, None
        if block:
            yield from self._end_block(block)

    def _write_text(self, kind: BlockKind, text: str, name: str = "") -> Iterator[Json]:
        if not (self._open_block and self._open_block.kind is kind):
            yield from self._close_block()
            is_complete = kind is not BlockKind.CALL
            self._open_block = ContentBlock(kind, len(self._blocks), name, is_complete=is_complete)
            self._blocks.append(self._open_block)
            yield from self._start_block(self._open_block)
        self._open_block.text_deltas.append(text)
        yield from self._extend_block(self._open_block, text)

    def _flush_texts(self) -> Iterator[Json]:
        texts, self._pending_texts = self._pending_texts, []
        for kind, text in texts:
            yield from self._write_text(kind, text)

    def _write_calls(self, delta: ReplyDelta) -> Iterator[Json]:
        for call in delta.calls:
            if call.call_index != self._call_index:
                self._call_index = call.call_index
                yield from self._close_block()
            yield from self._write_text(BlockKind.CALL, call.arguments, call.name)
            if call.is_final:
                self._blocks[-1].is_complete = True
                yield from self._close_block()

    def _build_events(self, delta: ReplyDelta) -> Iterator[Json]:
        self._finish_reason = delta.finish_reason
        texts = ((BlockKind.REASONING, delta.reasoning), (BlockKind.TEXT, delta.content))
        self._pending_texts += [(kind, text) for kind, text in texts if text]
        # A call's deltas must be consecutive, so text is deferred until the call ends.
        if not (self._open_block and self._open_block.kind is BlockKind.CALL):
            yield from self._flush_texts()
        yield from self._write_calls(delta)
        if delta.finish_reason:
            yield from self._flush_texts()
            if self._open_block and delta.finish_reason == "length":
                self._open_block.is_complete = False
            yield from self._close_block()

    def write_delta(self, delta: ReplyDelta) -> Iterator[str]:
        return map(self._serialize_event, self._build_events(delta))

    def build_response(self, replies: list[ReplyDelta]) -> Json:
        deque(self._build_events(replies[0]), maxlen=0)
        return self._build_response()
