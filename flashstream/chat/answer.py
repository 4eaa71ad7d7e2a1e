"""A choice as an iterator of text, which runs the model in the caller's thread."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, Self

from flashstream.chat.choice import Choice, ReplyDelta, format_tool_call


def _generate_deltas(
    choice: Choice, steps: Generator[None], per_token: bool
) -> Generator[ReplyDelta]:
    """Not a method: without a reference cycle, dropping an `Answer` frees its KV cache."""
    with closing(steps):
        while not ((delta := choice.collect_delta(per_token)) and delta.finish_reason):
            if delta:
                yield delta
            else:
                next(steps)
        if choice.sequence.finish_reason:
            next(steps, None)  # waits until the prompt cache is written
    yield delta


class Answer(Iterator[str]):
    """Yields text, but no reasoning, as it is generated. The attributes are always current."""

    def __init__(self, choice: Choice, steps: Generator[None], per_token: bool) -> None:
        """Yield once for each pass of `steps`, or if `per_token` for each token and at the end."""
        self.text = self.reasoning = ""
        self.token_ids: list[int] = []
        self.tool_calls: list[dict[str, Any]] = []  # in OpenAI's form
        self.stats = choice.sequence.stats
        self.finish_reason = choice.sequence.finish_reason
        self._choice, self._deltas = choice, _generate_deltas(choice, steps, per_token)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message to append to the conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in extras.items() if v}

    def __next__(self) -> str:
        delta, choice = next(self._deltas), self._choice
        sequence, start = choice.sequence, self.stats.prompt_tokens
        self.token_ids += sequence.history[start + len(self.token_ids) : start + choice.token_count]
        self.tool_calls += map(format_tool_call, delta.calls)
        self.reasoning += delta.reasoning
        self.text += delta.content
        if not sequence.unread_tokens:
            self.finish_reason = sequence.finish_reason  # distinguishes "context" from "length"
        if delta.finish_reason:
            self.reasoning, self.text = choice.split_complete_reply(self.reasoning, self.text)
            if delta.finish_reason != "length":
                self.finish_reason = delta.finish_reason
        return delta.content

    def read(self) -> str:
        """Generate the remaining tokens, and return the complete text."""
        for _ in self:
            pass
        return self.text

    def close(self) -> None:
        """Stop generating, and release the KV cache."""
        self._deltas.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
