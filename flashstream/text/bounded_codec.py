"""The `TextCodec` of a loaded model, whose overflow errors say how to enlarge the context."""

from typing import Protocol

from flashstream.errors import ContextError
from flashstream.text.codec import TextCodec
from flashstream.text.encoder import WINDOW_BYTES

_CHUNK_CHARACTERS = WINDOW_BYTES // 4  # so that a chunk takes no more memory than a window


class OverflowReporter(Protocol):
    @property
    def max_context(self) -> int: ...

    def create_error(self, token_count: int, is_estimate: bool) -> ContextError: ...


class BoundedTextCodec(TextCodec):
    context_limit: OverflowReporter | None = None

    def _estimate_token_count(self, text: str, max_count: int) -> int:
        """Count in chunks, which slightly overestimates. Extrapolate beyond `max_count`."""
        token_count = 0
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            if token_count > max_count:
                return token_count * len(text) // start
            chunk = text[start : start + _CHUNK_CHARACTERS].encode(errors="replace").decode()
            token_count += len(self.tokenizer.encode(chunk, add_special_tokens=False))
        return token_count

    def encode(self, text: str, max_tokens: int, add_special_tokens: bool = True) -> list[int]:
        try:
            return super().encode(text, max_tokens, add_special_tokens)
        except ContextError:
            if not (context_limit := self.context_limit):
                raise
        token_count = self._estimate_token_count(text, context_limit.max_context)
        raise context_limit.create_error(max(token_count, max_tokens + 1), is_estimate=True)
