"""Sampling parameters. Their field names are public, and are keys in a store's manifest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real

from flashstream.errors import FlashStreamError

TRUNCATION_SETTINGS = ("top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")


@dataclass(frozen=True)
class SamplingConstraints:
    """A checkpoint's rules for which tokens may follow, under transformers' names."""

    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    bad_words_ids: Sequence[Sequence[int]] = ()
    sequence_bias: Sequence[tuple[Sequence[int], float]] = ()
    no_repeat_ngram_size: int = 0
    min_length: int = 0  # including the prompt
    min_new_tokens: int | None = None  # overrides min_length
    exponential_decay_length_penalty: tuple[int, float] | None = None  # start index and factor

    # Properties of the sequence that the rules apply to.
    prompt_length: int = 0
    end_tokens: Sequence[int] = ()


@dataclass(frozen=True)
class SamplingParams:
    """Applied in this order, as in transformers. A temperature of 0 is greedy."""

    repetition_penalty: float = 1.0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    seed: int | None = None
    repetition_window: int | None = None  # tokens that the penalty considers; None for all
    constraints: SamplingConstraints = field(default_factory=SamplingConstraints)

    def __post_init__(self) -> None:
        for name, (number_type, is_valid, rule) in SAMPLING_RULES.items():
            if (value := getattr(self, name)) is None:
                continue
            if not isinstance(value, number_type):
                expected = "an integer" if number_type is Integral else "a number"
                raise FlashStreamError(f"{name} must be {expected}, not {value!r:.80}")
            if not is_valid(value):
                raise FlashStreamError(f"{name} must be {rule}, not {value}")


_COUNT = (Integral, lambda value: value >= 0, "0 or more")
_PROBABILITY = (Real, lambda value: 0 <= value <= 1, "from 0 to 1")
SAMPLING_RULES = {
    "repetition_penalty": (Real, lambda value: 0 < value < math.inf, "above 0"),
    "temperature": (Real, lambda value: 0 <= value < math.inf, "0 or more"),
    **dict.fromkeys(("top_k", "seed", "repetition_window"), _COUNT),
    **dict.fromkeys(("top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"), _PROBABILITY),
}
