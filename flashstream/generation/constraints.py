"""Apply penalties and a checkpoint's constraints, as transformers' logits processors do."""

from collections.abc import Sequence

import numpy as np

from flashstream.sampling_settings import SamplingConstraints, SamplingParams

# Above the -1e30 of a grammar's mask, so a suppressed token is sampled if no other is allowed.
SUPPRESSED_LOGIT = -1e20
_MAX_EXPONENT = 40  # keeps the length penalty finite in float32


def _matches_prefix(sequence: Sequence[int], history: Sequence[int]) -> bool:
    """Return whether `history` ends with all of `sequence` but its last token."""
    return len(sequence) == 1 or list(history[1 - len(sequence) :]) == list(sequence[:-1])


def _find_repeating_tokens(history: Sequence[int], ngram_size: int) -> np.ndarray:
    """Return the tokens that would complete an n-gram that `history` already has."""
    tokens = np.asarray(history)
    ngrams = np.lib.stride_tricks.sliding_window_view(tokens, ngram_size)
    is_match = (ngrams[:, :-1] == tokens[len(tokens) - ngram_size + 1 :]).all(axis=1)
    return ngrams[is_match, -1]


def _filter_token_ids(token_ids: Sequence[int] | np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Ignore ids outside the vocabulary, as transformers does. A draft model's may be smaller."""
    indices = np.asarray(token_ids, np.int64)
    return indices[(indices >= 0) & (indices < len(logits))]


def _add_length_penalty(constraints: SamplingConstraints, logits: np.ndarray, length: int) -> None:
    if not constraints.exponential_decay_length_penalty:
        return
    start_index, factor = constraints.exponential_decay_length_penalty
    if (excess_count := length - constraints.prompt_length - start_index) > 0:
        end_tokens = _filter_token_ids(constraints.end_tokens, logits)
        end_tokens = end_tokens[logits[end_tokens] > SUPPRESSED_LOGIT]
        growth = np.expm1(min(excess_count * np.log(factor), _MAX_EXPONENT))
        logits[end_tokens] += np.abs(logits[end_tokens]) * growth


def _find_suppressed_tokens(constraints: SamplingConstraints, history: Sequence[int]) -> list[int]:
    new_token_count, end_tokens = len(history) - constraints.prompt_length, constraints.end_tokens
    token_ids = [*constraints.suppress_tokens]
    if not new_token_count:
        token_ids += constraints.begin_suppress_tokens
    for sequence in constraints.bad_words_ids:
        is_end_token = len(sequence) == 1 and sequence[0] in end_tokens
        if not is_end_token and _matches_prefix(sequence, history):
            token_ids.append(sequence[-1])
    if 0 < constraints.no_repeat_ngram_size <= len(history):
        token_ids += _find_repeating_tokens(history, constraints.no_repeat_ngram_size).tolist()
    min_length = constraints.min_length
    if constraints.min_new_tokens is not None:
        min_length = constraints.prompt_length + constraints.min_new_tokens
    return [*token_ids, *end_tokens] if len(history) < min_length else token_ids


def process_logits(
    params: SamplingParams, logits: np.ndarray, history: Sequence[int]
) -> np.ndarray:
    """Apply penalties and constraints in transformers' order, to a copy if there are any."""
    penalty, window = params.repetition_penalty, params.repetition_window
    constraints, suppressed = (
        params.constraints,
        _find_suppressed_tokens(params.constraints, history),
    )
    has_biases = constraints.sequence_bias or constraints.exponential_decay_length_penalty
    if penalty == 1 and not (suppressed or has_biases):
        return logits
    logits = logits.copy()
    for sequence, bias in constraints.sequence_bias:
        if sequence[-1] < len(logits) and _matches_prefix(sequence, history):
            logits[sequence[-1]] += max(bias, SUPPRESSED_LOGIT)
    if penalty != 1 and window != 0:
        recent = _filter_token_ids(history if window is None else history[-window:], logits)
        logits[recent] *= np.where(logits[recent] < 0, penalty, 1 / penalty)
    indices = _filter_token_ids(suppressed, logits)
    logits[indices] = np.minimum(logits[indices], SUPPRESSED_LOGIT)
    _add_length_penalty(constraints, logits, len(history))
    return logits
