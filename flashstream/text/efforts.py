"""Map a requested reasoning effort to the nearest level that a chat template supports."""

from collections.abc import Callable
from dataclasses import dataclass

LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
DISABLED_NAMES = ("none", "off", "no_think")
_STANDARD_LEVELS = ("low", "medium", "high")
_UNKNOWN_LEVEL = "probe_effort"


@dataclass(frozen=True)
class EffortLevels:
    levels: tuple[str, ...]
    disabled_name: str | None  # the template's value for no reasoning, if it has one

    @classmethod
    def detect(cls, render: Callable[[str], str | None], is_harmony: bool) -> "EffortLevels":
        """`render` returns the prompt for an effort, or None if the template rejects it."""
        fallback = render(_UNKNOWN_LEVEL)

        def is_explicit(name: str) -> bool:
            return render(name) not in (None, fallback and fallback.replace(_UNKNOWN_LEVEL, name))

        if fallback is None:
            implicit_levels: tuple[str, ...] = ()
        elif _UNKNOWN_LEVEL in fallback and not is_harmony:
            # It interpolates any value, so only the model knows its levels.
            implicit_levels = LEVELS
        else:
            implicit_levels = _STANDARD_LEVELS  # the template's default branch, or gpt-oss's three
        levels = tuple(level for level in LEVELS if level in implicit_levels or is_explicit(level))
        return cls(levels, next(filter(is_explicit, DISABLED_NAMES), None))

    def find_nearest(self, effort: str) -> str | None:
        """Return the level nearest to `effort`, the higher on a tie. DISABLED_NAMES rank lowest."""
        rank = LEVELS.index(effort) if effort in LEVELS else -1
        return min(
            reversed(self.levels), key=lambda level: abs(LEVELS.index(level) - rank), default=None
        )
