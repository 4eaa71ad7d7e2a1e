"""One request as the engine sees it: tokens, sampler and stopping conditions."""

from collections import deque
from collections.abc import Callable, Collection

import numpy as np

from flashstream.decoder.kv_cache import KvCache
from flashstream.generation.agent_turn import AgentTurn
from flashstream.generation.sampling import Sampler
from flashstream.generation.stats import GenerationStats

MIN_PREFILL_TOKENS = 16


class TokenSequence:
    """`history` is the prompt and the generated tokens. The scheduler assigns and releases `kv`."""

    def __init__(
        self,
        prompt: list[int],
        max_tokens: int | None,
        context: int,
        sampler: Sampler,
        end_tokens: Collection[int],
    ) -> None:
        self.history, self.sampler, self.end_tokens = list(prompt), sampler, end_tokens
        self.has_seed = sampler.settings.seed is not None
        capacity = context - len(prompt) + 1
        self.remaining_token_count = capacity if max_tokens is None else min(capacity, max_tokens)
        self._limit_reason = "length" if self.remaining_token_count == max_tokens else "context"
        self.stats = GenerationStats(prompt_tokens=len(prompt))
        self.unread_tokens: deque[int] = deque()
        self.finish_reason = None if self.remaining_token_count else self._limit_reason
        self.kv: KvCache | None = None
        self.turn: AgentTurn | None = None
        self.prefill_progress = 0  # in tokens, prorated over the layers of the running pass
        self._on_prompt_logits: Callable[[int, np.ndarray], None] | None = None

    def score_prompt(self, on_logits: Callable[[int, np.ndarray], None]) -> None:
        """Call `on_logits(start_position, logits)` with every prompt token's logits."""
        self._on_prompt_logits, self.finish_reason = on_logits, None

    @property
    def is_scoring(self) -> bool:
        return bool(self._on_prompt_logits) and not self.stats.new_tokens

    @property
    def is_prefilling(self) -> bool:
        """Whether it is scheduled, with at least `MIN_PREFILL_TOKENS` tokens still to compute."""
        return bool(self.kv and len(self.history) - len(self.kv.tokens) >= MIN_PREFILL_TOKENS)

    def append_tokens(self, tokens: list[int]) -> None:
        for token in tokens:
            self.stats.new_tokens += 1
            if token in self.end_tokens:
                self.finish_reason = "stop"
                return
            self.history.append(token)
            self.unread_tokens.append(token)
            self.remaining_token_count -= 1
        if not self.remaining_token_count:
            self.finish_reason = self._limit_reason

    def consume_logits(self, logits: np.ndarray) -> None:
        """Report or sample `logits`: [token, vocabulary], for its last tokens in a pass."""
        assert self.kv
        if self._on_prompt_logits and self.is_scoring:
            self._on_prompt_logits(len(self.kv.tokens) - len(logits), logits)
        if len(self.kv.tokens) == len(self.history):
            can_sample = self.remaining_token_count
            self.append_tokens([self.sampler(logits[-1], self.history)] if can_sample else [])
