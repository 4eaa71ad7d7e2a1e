"""Accumulates the divergence of a model's logits from a reference's."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, Self

import numpy as np

_BATCH_ROWS = 16  # of logits, which bounds the temporary arrays
# The journal's key for each field, in the fields' order. Unfinished calibrations contain them.
_JOURNAL_KEYS = (
    "tokens surprise reference_surprise kl kl_squared agreements expert_uses expert_misses neurons"
)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


@dataclass
class QualityAccumulator:
    """Sums over tokens. `nll` is the negative log-likelihood."""

    token_count: int = 0
    nll: float = 0.0
    reference_nll: float = 0.0
    kl: float = 0.0
    kl_squared: float = 0.0
    top1_match_count: int = 0
    expert_use_count: int = 0
    expert_miss_count: int = 0  # of a simulated cache
    # By layer: all neurons, firing ones, selected ones, and those both firing and selected.
    neuron_counts: dict[str, list[int]] = field(default_factory=dict)

    def to_fields(self) -> dict[str, Any]:
        return dict(zip(_JOURNAL_KEYS.split(), astuple(self), strict=True))

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(*(fields[key] for key in _JOURNAL_KEYS.split()))

    @classmethod
    def merge(cls, accumulators: Iterable[Self]) -> Self:
        *columns, counts = zip(*map(astuple, accumulators), strict=True)
        totals = {layer: np.sum([c[layer] for c in counts], 0).tolist() for layer in counts[0]}
        values: list[Any] = [*map(sum, columns), totals]
        return cls(*values)

    def add_logits(self, reference: np.ndarray, logits: np.ndarray, targets: Sequence[int]) -> None:
        """Add the rows of `reference` and `logits` that have a next token in `targets`."""
        for start in range(0, len(targets), _BATCH_ROWS):
            batch = targets[start : start + _BATCH_ROWS]
            p, q = (_log_softmax(x[start : start + len(batch)]) for x in (reference, logits))
            kl = (np.exp(p) * (p - q)).sum(1, np.float64)
            self.token_count += len(batch)
            self.nll -= float(q[range(len(batch)), batch].sum())
            self.reference_nll -= float(p[range(len(batch)), batch].sum())
            self.kl += float(kl.sum())
            self.kl_squared += float(kl @ kl)
            self.top1_match_count += int((p.argmax(1) == q.argmax(1)).sum())

    @property
    def kl_bound(self) -> float:
        """The mean KL divergence plus two standard errors."""
        mean, count = self.kl / self.token_count, self.token_count
        return mean + 2 * (max(self.kl_squared / count - mean**2, 0) / count) ** 0.5

    def compute_metrics(self) -> dict[str, Any]:
        return {
            "tokens": self.token_count,
            "perplexity": math.exp(min(self.nll / self.token_count, 700)),
            "reference_perplexity": math.exp(min(self.reference_nll / self.token_count, 700)),
            "kl": max(self.kl / self.token_count, 0.0),
            "top1_agreement": self.top1_match_count / self.token_count,
            "layers": [
                {
                    "layer": int(layer),
                    "recall": correct / firing if firing else 1.0,
                    "precision": correct / selected if selected else 1.0,
                    "density": selected / total,
                }
                for layer, (total, firing, selected, correct) in self.neuron_counts.items()
            ],
        }
