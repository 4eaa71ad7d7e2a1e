"""OpenAI's completions and chat completions, whose requests need no translation."""

import json
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import starmap

from flashstream.chat.choice import ReplyDelta, format_tool_call
from flashstream.chat.schemas.base import parse_body
from flashstream.chat.schemas.openai_request import ChatRequest, CompletionRequest, OpenAiRequest
from flashstream.server.errors import ApiError
from flashstream.server.protocols import writer
from flashstream.server.protocols.writer import Json
from flashstream.text.tool_calls.deltas import CallDelta

PROGRESS_INTERVAL_S = 0.25
_DONE = "data: [DONE]\n\n"


def _serialize_event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


class CompletionWriter(writer.ResponseWriter):
    id_prefix, object_name, chunk_name = "cmpl-", "text_completion", "text_completion"

    def __init__(self, request: OpenAiRequest, group: writer.ChoiceGroup) -> None:
        self._group, self._codec = group, group.codec
        self._has_logprobs = request.top_logprob_count is not None
        self._is_streamed = request.stream
        self._include_usage = request.stream_options.include_usage
        self._is_progress_requested = request.return_progress
        self._header = {
            "id": writer.create_id(self.id_prefix),
            "object": self.chunk_name if request.stream else self.object_name,
            "created": int(time.time()),
            "model": group.model_name,
        }
        self._sent_counts: Counter[int] = Counter()  # for each choice
        self._started_call_counts: Counter[int] = Counter()

    def _format_token(self, token: int) -> str:
        token_bytes = self._codec.get_token_bytes(token)
        try:
            return token_bytes.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)

    def _format_logprobs(self, delta: ReplyDelta) -> Json:
        offsets = []
        for token, _, _ in delta.logprobs:
            offsets.append(self._sent_counts[delta.index])
            if token not in self._codec.special_ids:
                starts = (byte & 0xC0 != 0x80 for byte in self._codec.get_token_bytes(token))
                self._sent_counts[delta.index] += sum(starts)
        return {
            "tokens": [self._format_token(entry.token) for entry in delta.logprobs],
            "token_logprobs": [entry.logprob for entry in delta.logprobs],
            "top_logprobs": [
                None
                if logprob is None
                else {self._format_token(t): p for t, p in (*top, (token, logprob))}
                for token, logprob, top in delta.logprobs
            ],
            "text_offset": offsets,
        }

    def _format_content(self, delta: ReplyDelta) -> Json:
        return {"text": delta.content}

    def _build_body(self, deltas: list[ReplyDelta]) -> Json:
        choices = [
            {
                "index": delta.index,
                **self._format_content(delta),
                "finish_reason": delta.finish_reason,
                "logprobs": self._format_logprobs(delta) if self._has_logprobs else None,
            }
            for delta in deltas
        ]
        return {**self._header, "choices": choices, "usage": None}

    def _format_metrics(self) -> Json:
        """The timings are the first choice's, under llama.cpp's names where it has them."""
        group, stats = self._group, self._group.choices[0].sequence.stats
        usage = {
            "prompt_tokens": group.prompt_tokens,
            "completion_tokens": group.new_tokens,
            "total_tokens": group.prompt_tokens + group.new_tokens,
            "prompt_tokens_details": {"cached_tokens": group.reused_tokens},
        }
        timings = {
            "prompt_per_second": stats.prefill_tok_s,
            "predicted_per_second": stats.decode_tok_s,
            "hit_rate": stats.hit_rate,
            "read_bytes_per_token": stats.read_bytes_per_token,
        }
        return {"usage": usage, "timings": timings}

    def build_response(self, deltas: list[ReplyDelta]) -> Json:
        return self._build_body(deltas) | self._format_metrics()

    def write_delta(self, delta: ReplyDelta) -> Iterator[str]:
        yield _serialize_event(self._build_body([delta]))

    @property
    def _reports_progress(self) -> bool:
        return self._is_progress_requested and not self._group.choices[0].sequence.stats.new_tokens

    def get_keep_alive_interval(self) -> float:
        return PROGRESS_INTERVAL_S if self._reports_progress else super().get_keep_alive_interval()

    def write_keep_alive(self) -> str:
        if not self._reports_progress:
            return super().write_keep_alive()
        sequence = self._group.choices[0].sequence
        total, reused = sequence.stats.prompt_tokens, sequence.stats.reused_tokens
        processed = max(sequence.prefill_progress, reused)
        progress = {"total": total, "cache": reused, "processed": processed}
        return _serialize_event(self._build_body([ReplyDelta(0)]) | {"prompt_progress": progress})

    def write_end(self) -> Iterator[str]:
        if self._include_usage:
            yield _serialize_event(self.build_response([]))
        yield _DONE

    def write_error(self, error: ApiError) -> Iterator[str]:
        yield _serialize_event(error.to_json())
        yield _DONE


class ChatCompletionWriter(CompletionWriter):
    id_prefix, object_name, chunk_name = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _format_logprobs(self, delta: ReplyDelta) -> Json:
        def format_entry(token: int, logprob: float | None) -> Json:
            token_bytes = [*self._codec.get_token_bytes(token)]
            return {"token": self._format_token(token), "logprob": logprob, "bytes": token_bytes}

        entries = [
            format_entry(token, logprob) | {"top_logprobs": [*starmap(format_entry, top)]}
            for token, logprob, top in delta.logprobs
        ]
        return {"content": entries}

    def _format_call(self, call: CallDelta, choice_index: int) -> Json:
        if not self._is_streamed:
            return format_tool_call(call)
        if call.call_index < self._started_call_counts[choice_index]:
            return {"index": call.call_index, "function": {"arguments": call.arguments}}
        self._started_call_counts[choice_index] += 1
        return {"index": call.call_index, **format_tool_call(call)}

    def _format_content(self, delta: ReplyDelta) -> Json:
        message: Json = {} if self._sent_counts[delta.index] else {"role": "assistant"}
        self._sent_counts[delta.index] += 1
        if delta.content or not self._is_streamed:
            message["content"] = delta.content or (None if delta.calls else "")
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [self._format_call(call, delta.index) for call in delta.calls]
        return {"delta" if self._is_streamed else "message": message}


def parse_completion_request(body: bytes) -> writer.ParsedRequest:
    request = parse_body(CompletionRequest, body)
    return writer.ParsedRequest(request, partial(CompletionWriter, request))


def parse_chat_request(body: bytes) -> writer.ParsedRequest:
    request = parse_body(ChatRequest, body)
    return writer.ParsedRequest(request, partial(ChatCompletionWriter, request))
