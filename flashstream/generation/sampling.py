"""Sample a token from logits."""

import math
import secrets
from collections.abc import Sequence

import numpy as np

from flashstream.errors import FlashStreamError
from flashstream.generation.constraints import process_logits
from flashstream.sampling_settings import SamplingParams

_MIN_COLUMN_COUNT = 2048  # NumPy reduces long rows fastest


def _compute_entropy(probabilities: np.ndarray) -> float:
    nonzero = probabilities[probabilities > 0]
    return float(-(nonzero * np.log(nonzero)).sum())


def _drop_tokens(probabilities: np.ndarray, is_dropped: np.ndarray) -> np.ndarray:
    probabilities[is_dropped] = 0
    return probabilities / probabilities.sum()


def _keep_typical_tokens(probabilities: np.ndarray, mass: float) -> np.ndarray:
    """Keep the tokens whose surprisal is nearest to the entropy, up to a total of `mass`."""
    with np.errstate(divide="ignore"):
        distances = np.abs(np.log(probabilities) + _compute_entropy(probabilities))
    order = np.flatnonzero(probabilities)
    order = order[np.argsort(distances[order])]
    last_index = min(int(np.searchsorted(probabilities[order].cumsum(), mass)), len(order) - 1)
    return _drop_tokens(probabilities, distances > distances[order[last_index]])


def _apply_cutoff(probabilities: np.ndarray, cutoff: float) -> np.ndarray:
    return _drop_tokens(probabilities, probabilities < min(cutoff, probabilities.max()))


def _find_top_candidates(logits: np.ndarray, top_k: int) -> np.ndarray:
    """Return a few tokens that include the `top_k` highest, much faster than a partition does."""
    width = min(max(_MIN_COLUMN_COUNT, 4 * top_k), len(logits))
    table = logits[: len(logits) // width * width].reshape(-1, width)
    maxima = table.max(0)
    threshold = np.partition(maxima, -top_k)[-top_k]
    columns = np.flatnonzero(~(maxima < threshold))  # with any NaN
    tokens = (np.arange(0, table.size, width)[:, None] + columns).ravel()
    tokens = np.concatenate([tokens, np.arange(table.size, len(logits))])
    return tokens[~(logits[tokens] < threshold)]


def _hash_to_exponential(key: int, indices: np.ndarray) -> np.ndarray:
    """Return the SplitMix64 sequence of `key` at `indices`, as exponential variates."""
    state = indices.astype(np.uint64) * 0x9E3779B97F4A7C15 + key
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
    state = (state ^ state >> 27) * 0x94D049BB133111EB
    return -np.log1p(((state ^ state >> 31) >> 11) * -(2.0**-53))


class Sampler:
    """Its random numbers depend only on the seed and the position, so a drafter can share them.

    A vocabulary is large, and truncation leaves few tokens. So most steps see only those tokens.
    """

    def __init__(self, settings: SamplingParams) -> None:
        self.settings = settings
        self._seed = secrets.randbits(64) if settings.seed is None else settings.seed

    def _truncate_weights(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Apply `top_k`, `top_p` and `min_p`. Return tokens in ascending order, and weights."""
        params, tokens = self.settings, None
        if 0 < params.top_k < len(logits):
            logits = logits[tokens := _find_top_candidates(logits, params.top_k)]
        weights = np.subtract(logits, logits.max(), dtype=np.float64)
        with np.errstate(over="ignore"):
            np.exp(np.divide(weights, params.temperature, out=weights), out=weights)
        min_weight = params.min_p  # the likeliest token has a weight of 1
        if 0 < params.top_k < len(weights):
            weights[weights < np.partition(weights, -params.top_k)[-params.top_k]] = 0
        if params.top_p < 1:
            total = weights.sum()
            # Weights below this bound cannot add up to the tail, so they need no sorting.
            bound = min(1, (1 - params.top_p) * total / len(weights))
            ranked = -np.sort(-weights[weights >= bound])
            end = min(int(np.searchsorted(ranked.cumsum(), params.top_p * total)), len(ranked) - 1)
            min_weight = max(min_weight, ranked[end])
        if tokens is None and not min_weight:
            return np.arange(len(weights), dtype=np.int32), weights
        indices = np.flatnonzero(~(weights < min_weight))
        return indices if tokens is None else tokens[indices], weights[indices]

    def compute_probabilities(
        self, logits: np.ndarray, history: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return some tokens in ascending order, and their probabilities. The others have none."""
        params = self.settings
        tokens, probabilities = self._truncate_weights(process_logits(params, logits, history))
        probabilities /= probabilities.sum()
        if params.typical_p < 1:
            probabilities = _keep_typical_tokens(probabilities, params.typical_p)
        if 0 < params.epsilon_cutoff < 1:
            probabilities = _apply_cutoff(probabilities, params.epsilon_cutoff)
        if 0 < params.eta_cutoff < 1:
            cutoff = math.sqrt(params.eta_cutoff) * math.exp(-_compute_entropy(probabilities))
            probabilities = _apply_cutoff(probabilities, min(params.eta_cutoff, cutoff))
        return tokens, probabilities

    def _draw_noise(self, tokens: np.ndarray, position: int) -> np.ndarray:
        """Return an exponential variate for each of `tokens`, whatever the other tokens are."""
        params = self.settings
        if params.seed is None and (params.top_k or params.top_p < 1 or params.min_p):
            return _hash_to_exponential(self._seed, tokens + np.int64(position << 32))
        # A seed's answers depend on this sequence, which can only be generated from its start.
        generator = np.random.default_rng([self._seed, position])
        noise = generator.standard_exponential(tokens[-1] + 1)
        return noise if len(noise) == len(tokens) else noise[tokens]

    def _perturb_probabilities(
        self, logits: np.ndarray, history: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        tokens, probabilities = self.compute_probabilities(logits, history)
        if len(tokens) > 1:
            noise = self._draw_noise(tokens, len(history))
            probabilities /= np.add(noise, 1e-300, out=noise)
        return tokens, probabilities

    def compute_scores(self, logits: np.ndarray, history: Sequence[int]) -> np.ndarray:
        """Return scores whose argmax is a sample (the Gumbel-max trick). They may be `logits`."""
        if not self.settings.temperature:
            return process_logits(self.settings, logits, history)
        tokens, values = self._perturb_probabilities(logits, history)
        scores = np.full(len(logits), -np.inf)
        with np.errstate(divide="ignore"):
            scores[tokens] = np.log(values)
        return scores

    def __call__(self, logits: np.ndarray, history: Sequence[int]) -> int:
        if self.settings.temperature:
            tokens, scores = self._perturb_probabilities(logits, history)
            token = int(tokens[scores.argmax()])
        else:
            token = int(self.compute_scores(logits, history).argmax())
        if not math.isfinite(logits[token]):
            raise FlashStreamError("the model's logits are not finite: its weights overflow")
        return token
