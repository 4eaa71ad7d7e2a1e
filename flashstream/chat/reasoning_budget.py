"""Ending a reply's reasoning after a number of tokens."""

from collections import deque

import numpy as np

from flashstream.text.codec import IncrementalDetokenizer, TextCodec
from flashstream.text.reasoning import ReasoningSplitter

_MAX_CONTINUATION_BYTES = 3  # of a UTF-8 character


class ReasoningBudget:
    """Tracks tokens as they are sampled, since one pass may accept several draft tokens."""

    def __init__(
        self,
        max_tokens: int,
        codec: TextCodec,
        detokenizer: IncrementalDetokenizer,
        splitter: ReasoningSplitter,
    ) -> None:
        self._remaining_tokens = max_tokens
        self._codec, self._detokenizer, self._splitter = codec, detokenizer, splitter
        self._forced_tokens: deque[int] = deque()
        self.has_truncated = False

    def _is_exhausted(self) -> bool:
        if self._remaining_tokens > 0 or not self._splitter.is_reasoning:
            return False
        is_inside_character = self._detokenizer.get_pending_text().endswith("\ufffd")
        return not is_inside_character or self._remaining_tokens <= -_MAX_CONTINUATION_BYTES

    def pop_forced_token(self, forbidden: np.ndarray | None) -> int | None:
        """Return the closing tag's next token, if the budget is spent and `forbidden` allows it."""
        if not self._forced_tokens and self._is_exhausted():
            closer = self._splitter.get_closer(is_final=self.has_truncated)
            self._forced_tokens.extend(self._codec.encode_continuation(closer))
            self.has_truncated = True
        if self._forced_tokens and forbidden is not None and forbidden[self._forced_tokens[0]]:
            self._forced_tokens.clear()
        return self._forced_tokens.popleft() if self._forced_tokens else None

    def accept_token(self, token: int) -> None:
        self._remaining_tokens -= self._splitter.is_reasoning
        self._splitter.feed(self._detokenizer.add_token(token))
