"""The caller's inputs to the planner."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from flashstream.errors import FlashStreamError
from flashstream.planning.neuron_selection import NeuronChoices

DEFAULT_MAX_KL = 0.005
DEVICES = ("auto", "cpu", "cuda")
MAX_THREADS, MAX_SEQUENCES = 256, 64


def _reserve_nothing(vocab_size: int) -> int:
    return 0


@dataclass(frozen=True)
class CallerOverhead:
    """The caller's part of the budget: permanent, and a guaranteed reservation by vocab size."""

    fixed_bytes: int = 0
    get_reservation_bytes: Callable[[int], int] = _reserve_nothing  # options must be picklable


@dataclass(frozen=True)
class PlanOptions:
    budget: int
    threads: int
    context: int | None = None  # None for the largest that fits
    max_kl: float = DEFAULT_MAX_KL
    draft: bool = True
    kv_bits: int = 16
    device: str = "auto"
    vram: int | None = None
    sequences: int = 1  # that may each fill a context
    overhead: CallerOverhead = field(default_factory=CallerOverhead)

    # For calibration and self-tests.
    min_pass_tokens: int = 8  # that the workspace always holds
    min_pass_outputs: int = 8
    stream_predictors: bool = False  # as dense tables, so that they fit in any budget
    neuron_choices: NeuronChoices | None = None  # overrides the planner's choice

    def __post_init__(self) -> None:
        rules = {
            "kv_bits": (self.kv_bits in (8, 16), "8 or 16"),
            "threads": (1 <= self.threads <= MAX_THREADS, f"from 1 to {MAX_THREADS}"),
            "sequences": (1 <= self.sequences <= MAX_SEQUENCES, f"from 1 to {MAX_SEQUENCES}"),
            "context": (self.context is None or self.context >= 1, "1 or more"),
            "max_kl": (self.max_kl >= 0, "0 or more"),
            "device": (self.device in DEVICES, f"one of {', '.join(DEVICES)}"),
        }
        for name, (is_valid, rule) in rules.items():
            if not is_valid:
                raise FlashStreamError(f"{name} must be {rule}, not {getattr(self, name)!r}")
        if self.device == "cpu" and self.vram is not None:
            raise FlashStreamError("--vram and --device cpu contradict each other")

    def add_overhead(self, nbytes: int) -> "PlanOptions":
        """Return a copy that leaves `nbytes` more of the budget to the caller."""
        overhead = replace(self.overhead, fixed_bytes=self.overhead.fixed_bytes + nbytes)
        return replace(self, overhead=overhead)
