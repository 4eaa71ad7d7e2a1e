"""Measures the cost of skipping weights, with the same selection code as decoding."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from flashstream.calibration.quality import QualityAccumulator
from flashstream.calibration.simulated_cache import SimulatedCache
from flashstream.decoder.decoder import Decoder
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.probe import Probe
from flashstream.generation.prefill import prefill
from flashstream.planning.expert_skipping import SkipRule
from flashstream.planning.neuron_selection import PredictorSpec
from flashstream.planning.stored_model import CalibrationLevel, StoredModel


@dataclass(frozen=True)
class Trial:
    """A configuration for skipping weights. Both mappings are by layer."""

    predictors: Mapping[int, PredictorSpec] = field(default_factory=dict)
    expert_rules: Mapping[int, SkipRule] = field(default_factory=dict)
    cached_fraction: float = 0.0  # of the experts

    @classmethod
    def from_level(cls, stored: StoredModel, level: CalibrationLevel) -> "Trial":
        indices = [(n, index) for n, index in enumerate(level["rungs"]) if index is not None]
        return cls({n: stored.get_predictor(n, stored.read_statistics(n), i) for n, i in indices})


EXACT = Trial()


class _NeuronCounter:
    """Counts the neurons that fire, and those that `trial` selects, into `quality`."""

    def __init__(self, trial: Trial, is_relu: bool, quality: QualityAccumulator) -> None:
        self._trial, self._is_relu, self._quality = trial, is_relu, quality
        self._mask: np.ndarray | None = None

    def on_input(self, layer: int, x: np.ndarray, mask: np.ndarray | None) -> None:
        self._mask = mask

    def on_neurons(self, layer: int, start: int, activations: np.ndarray) -> None:
        neurons = slice(start, start + activations.shape[1])
        predictor, cutoff = self._trial.predictors.get(layer), np.float32(0)
        if predictor and predictor.threshold_index is not None and not self._is_relu:
            threshold = predictor.statistics.thresholds[predictor.threshold_index]
            cutoff = predictor.statistics.activation_thresholds[neurons] * threshold
        is_firing = np.abs(activations) > cutoff
        is_selected = np.ones_like(is_firing) if self._mask is None else self._mask[:, neurons]
        counts = self._quality.neuron_counts.setdefault(str(layer), [0, 0, 0, 0])
        counts[0] += is_firing.size
        for index, events in enumerate((is_firing, is_selected, is_firing & is_selected), 1):
            counts[index] += int(np.count_nonzero(events))


class Scorer:
    """Runs windows of text through an exact decoder, and applies a trial with a probe."""

    def __init__(self, decoder: Decoder, kernels: Mapping[str, int]) -> None:
        self.decoder, self._model, self._kernels = decoder, decoder.architecture, kernels
        self._kv = KvCache(decoder.pools)

    def create_simulated_caches(self, trial: Trial) -> dict[int, SimulatedCache]:
        routed = self._model.routed_ffns
        return {
            layer: SimulatedCache(self._kernels, routed[layer].router, trial.cached_fraction, rule)
            for layer, rule in trial.expert_rules.items()
        }

    def run_passes(self, tokens: list[int], probe: Probe) -> Iterator[tuple[slice, np.ndarray]]:
        """Prefill `tokens`, and yield each pass's positions and logits."""
        self._kv.trim(0)
        for logits in prefill(self.decoder, self._kv, tokens, all_outputs=True, probe=probe):
            end = len(self._kv.tokens)
            yield slice(end - len(logits), end), logits

    def compute_logits(self, tokens: list[int], trial: Trial = EXACT) -> np.ndarray:
        result = np.empty((len(tokens), self._model.vocab_size), np.float32)
        probe = Probe(trial.predictors, self.create_simulated_caches(trial))
        for rows, logits in self.run_passes(tokens, probe):
            result[rows] = logits
        return result

    def score_window(
        self,
        tokens: list[int],
        trial: Trial,
        reference: np.ndarray | None,
        quality: QualityAccumulator,
    ) -> None:
        """Add `trial`'s divergence on `tokens` from `reference`, or from itself, to `quality`."""
        caches = self.create_simulated_caches(trial)
        probe = Probe(trial.predictors, caches)
        if not self._model.routed_ffns:  # a mixture skips no neurons, even in its dense layers
            counter = _NeuronCounter(trial, self._model.has_exact_zeros, quality)
            probe = replace(probe, on_input=counter.on_input, on_neurons=counter.on_neurons)
        for rows, logits in self.run_passes(tokens, probe):
            expected = logits if reference is None else reference[rows]
            quality.add_logits(expected, logits, tokens[rows.start + 1 : rows.stop + 1])
        quality.expert_use_count += sum(cache.use_count for cache in caches.values())
        quality.expert_miss_count += sum(cache.miss_count for cache in caches.values())
