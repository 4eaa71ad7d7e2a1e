"""Find markers in text that arrives incrementally."""

from collections.abc import Collection, Sequence


def split_at_marker(text: str, markers: Collection[str]) -> tuple[str, str | None, str]:
    """Partition `text` at the first of `markers`.

    If there is none, return None as the marker, and the suffix that could still become one.
    """
    matches = [(offset, marker) for marker in markers if (offset := text.find(marker)) >= 0]
    if matches:
        offset, marker = min(matches)
        return text[:offset], marker, text[offset + len(marker) :]
    min_offset = max(len(text) - max(map(len, markers), default=0), 0)
    partial_starts = (
        offset
        for offset in range(min_offset, len(text))
        if any(marker.startswith(text[offset:]) for marker in markers)
    )
    offset = next(partial_starts, len(text))
    return text[:offset], None, text[offset:]


class StopStringMatcher:
    """Passes text through up to the first stop string, and drops everything after it."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings, self._pending = stop_strings, ""
        self.matched_string: str | None = None

    def feed(self, text_delta: str) -> str:
        if self.matched_string:
            return ""
        buffered_text = self._pending + text_delta
        text, stop_string, remainder = split_at_marker(buffered_text, self._stop_strings)
        self.matched_string, self._pending = stop_string, "" if stop_string else remainder
        return text

    def finish(self) -> str:
        return self._pending


class WhitespaceBuffer:
    """Buffers trailing whitespace until text follows, so that it can be dropped before a marker."""

    def __init__(self) -> None:
        self._pending: list[str] = []

    def feed(self, text_delta: str) -> str:
        text = text_delta.rstrip()
        output = self.flush() + text if text else ""
        self._pending.append(text_delta[len(text) :])
        return output

    def flush(self) -> str:
        whitespace, self._pending = "".join(self._pending), []
        return whitespace
