"""What a request adds to sampling: biases, penalties, a grammar, a reasoning budget, logprobs."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from flashstream.chat.reasoning_budget import ReasoningBudget
from flashstream.chat.request import GenerationOptions
from flashstream.generation.sampling import Sampler, SamplingParams

if TYPE_CHECKING:
    from flashstream.grammar.matcher import GrammarMatcher


class TokenLogprobs(NamedTuple):
    """Log-probabilities under the model's own distribution, before any sampling setting."""

    token: int
    logprob: float | None  # None for a prompt's first token
    top: list[tuple[int, float]]  # (token, logprob), in descending order


def compute_logprobs(logits: np.ndarray, token: int, top_count: int) -> TokenLogprobs:
    shifted = logits - logits.max()
    log_sum = float(np.log(np.exp(shifted).sum(dtype=np.float64)))
    top = []
    if top_count:
        indices = np.argpartition(-shifted, min(top_count, len(shifted) - 1))[:top_count].tolist()
        top = [(index, float(shifted[index]) - log_sum) for index in indices]
        top.sort(key=lambda pair: -pair[1])
    return TokenLogprobs(token, float(shifted[token]) - log_sum, top)


class LogitsProcessor(Sampler):
    """Must be called once for each generated token, in order. Drafters call `compute_scores`."""

    def __init__(
        self,
        settings: SamplingParams,
        options: GenerationOptions,
        grammar: "GrammarMatcher | None",
        budget: ReasoningBudget | None,
    ) -> None:
        super().__init__(settings)
        self._options, self._grammar, self._budget = options, grammar, budget
        self._bias_tokens = np.array([*options.logit_bias], np.int64)
        self._biases = np.array([*options.logit_bias.values()], np.float32)
        self._has_penalty = bool(options.presence_penalty or options.frequency_penalty)
        self._token_counts: Counter[int] = Counter()
        self.logprobs: deque[TokenLogprobs] = deque()  # of the tokens that are still unread
        changes_logits = grammar or budget or options.logit_bias or self._has_penalty
        self.is_needed = bool(changes_logits) or options.top_logprobs is not None

    def __call__(self, logits: np.ndarray, history: Sequence[int]) -> int:
        options, counts, adjusted = self._options, self._token_counts, logits.copy()
        adjusted[self._bias_tokens] += self._biases
        if counts and self._has_penalty:
            frequency_penalties = options.frequency_penalty * np.array([*counts.values()])
            adjusted[[*counts]] -= options.presence_penalty + frequency_penalties
        forbidden = self._grammar.compute_forbidden_mask() if self._grammar else None
        if forbidden is not None:
            adjusted[forbidden] = -1e30
        token = self._budget.pop_forced_token(forbidden) if self._budget else None
        if token is None:
            token = super().__call__(adjusted, history)
        if self._budget:
            self._budget.accept_token(token)
        counts[token] += 1
        if self._grammar:
            self._grammar.accept_token(token)
        if options.top_logprobs is not None:
            self.logprobs.append(compute_logprobs(logits, token, options.top_logprobs))
        return token
