"""Tokenize text in working memory that does not grow with its length.

Tokenizing takes hundreds of bytes per token, so a long text is encoded in overlapping windows. Only
the margins of a window can differ from the tokens of the complete text. The encoder switches to the
next window in an overlap, clear of those margins, where both have the same tokens and words.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from flashstream.errors import ContextError, FlashStreamError
from flashstream.text.surrogates import replace_surrogates

WINDOW_BYTES = 8192
# In characters: the untrusted margin of a window, and the overlap on which two must agree.
_MARGIN_LENGTH, _OVERLAP_LENGTH = 256, 64
_MAX_SHIFT = 1024  # the length of the longest token of one repeated character
_WORD_CACHE_SIZE = 256  # the library's default of 10,000 can take 60 MB
_LONG_WHITESPACE = re.compile(rf"(?<!\s)(?=\s{{{_MARGIN_LENGTH // 2}}})([\r\n]*)\s*")
_DIGITS = re.compile(r"\d+")


class _WhitespaceRun(NamedTuple):
    """A long run of whitespace. How a pre-tokenizer splits it depends on both of its ends."""

    start: int
    end: int
    first_space: int  # the offset of the first character that is not a line break
    last_break: int  # the offset of the last line break, or -1

    @classmethod
    def from_match(cls, match: re.Match[str]) -> "_WhitespaceRun":
        last_break = max(match.string.rfind(character, *match.span()) for character in "\r\n")
        return cls(*match.span(), match.end(1), last_break)


class _TokenWindow(NamedTuple):
    """All offsets count characters from the start of the complete text."""

    end: int
    ids: list[int]
    token_ends: list[int]
    word_ids: list[int | None]

    def count_tokens_before(self, offset: int) -> int:
        return bisect_right(self.token_ends, offset)

    def find_boundary_before(self, offset: int) -> int:
        count = self.count_tokens_before(offset)
        return self.token_ends[count - 1] if count else 0

    def get_tokens(self, start: int, end: int) -> list[tuple[int, int, bool]]:
        """Return (id, end offset, starts a word) for each token that ends in (start, end]."""
        ids, word_ids = self.ids, self.word_ids
        return [
            (ids[index], self.token_ends[index], word_ids[index] != word_ids[index - 1])
            for index in range(self.count_tokens_before(start), self.count_tokens_before(end))
        ]


class _WindowedEncoding:
    def __init__(self, tokenizer: Tokenizer, text: str) -> None:
        self._tokenizer, self._text = tokenizer, text
        self._runs = [*map(_WhitespaceRun.from_match, _LONG_WHITESPACE.finditer(text))]
        self._last_shift = 0

    def _find_run(self, offset: int) -> _WhitespaceRun | None:
        count = bisect_right(self._runs, offset, key=lambda run: run.start)
        return self._runs[count - 1] if count and offset < self._runs[count - 1].end else None

    def _encode_window(self, start: int, end: int) -> _TokenWindow:
        """Encode text[start:end]. Extend a cut whitespace run with the context at its far end."""
        text, prefix, suffix = self._text, "", ""
        if run := self._find_run(start):
            prefix = text[max(run.start - _OVERLAP_LENGTH, 0) : run.start]
            prefix += " " * (run.first_space < start)
        if run := self._find_run(end):
            suffix = "\n" * (run.last_break >= end) + text[run.end : run.end + _OVERLAP_LENGTH]
        if digits := _DIGITS.match(text, end):  # a pattern may group them in threes from the right
            suffix += "0" * (len(digits[0]) % 3)
        window_text = prefix + text[start:end] + suffix
        encoding = self._tokenizer.encode(window_text, add_special_tokens=False)
        token_ends = [token_end + start - len(prefix) for _, token_end in encoding.offsets]
        return _TokenWindow(end, encoding.ids, token_ends, encoding.word_ids)

    def _encode_full_window(self, start: int) -> _TokenWindow:
        data = self._text[start : start + WINDOW_BYTES].encode()[:WINDOW_BYTES]
        return self._encode_window(start, start + len(data.decode(errors="ignore")))

    def _find_next_window(self, window: _TokenWindow, overlap_end: int) -> _TokenWindow | None:
        """Return a window that agrees with `window` on the overlap that ends at `overlap_end`."""
        overlap = window.find_boundary_before(overlap_end - _OVERLAP_LENGTH), overlap_end
        expected = window.get_tokens(*overlap)
        start = window.find_boundary_before(overlap[0] - _MARGIN_LENGTH)
        candidate = self._encode_full_window(max(start - self._last_shift, 0))
        if candidate.get_tokens(*overlap) == expected:
            return candidate
        # A prefix space that the tokenizer adds can misalign a run of one repeated character.
        for shift in range(min(_MAX_SHIFT, start + 1)):
            if self._encode_window(start - shift, window.end).get_tokens(*overlap) == expected:
                self._last_shift, candidate = shift, self._encode_full_window(start - shift)
                return candidate if candidate.get_tokens(*overlap) == expected else None
        return None

    def iter_token_runs(self) -> Iterator[tuple[list[int], int]]:
        """Yield consecutive runs of token ids, each with its end offset in the text."""
        window, start_index, offset = self._encode_full_window(0), 0, 0
        while window.end < len(self._text):
            overlap_end = window.find_boundary_before(window.end - _MARGIN_LENGTH)
            next_window = overlap_end > offset and self._find_next_window(window, overlap_end)
            if not next_window:
                raise FlashStreamError(
                    f"the text cannot be tokenized after character {offset:,}: the tokenizer "
                    f"treats more than {WINDOW_BYTES:,} bytes there as one unit"
                )
            yield window.ids[start_index : window.count_tokens_before(overlap_end)], overlap_end
            window, offset = next_window, overlap_end
            start_index = window.count_tokens_before(offset)
        yield window.ids[start_index:], len(self._text)


class WindowedEncoder:
    def __init__(self, tokenizer: bytes, config: dict[str, Any]) -> None:
        """`tokenizer` is a tokenizer.json, and `config` is the manifest's `text` entry."""
        self.tokenizer = Tokenizer.from_buffer(tokenizer)
        self.tokenizer.encode_special_tokens = config.get("split_special_tokens", False)
        if hasattr(self.tokenizer.model, "_resize_cache"):  # WordPiece has no cache
            self.tokenizer.model._resize_cache(_WORD_CACHE_SIZE)
        # The library's `rstrip` would also strip non-ASCII whitespace, which llama.cpp keeps.
        markers = "|".join(map(re.escape, config.get("strip_after", [])))
        self._strip_pattern = re.compile(rf"({markers})[ \t-\r]+") if markers else None

    def _get_special_affixes(self, text: str) -> tuple[list[int], list[int]]:
        """Return the special tokens that the tokenizer adds before and after `text`."""
        encoding = self.tokenizer.encode(text[:_MARGIN_LENGTH])
        ids, sequences = encoding.ids, encoding.sequence_ids
        text_indices = [index for index, sequence in enumerate(sequences) if sequence is not None]
        return (ids[: text_indices[0]], ids[text_indices[-1] + 1 :]) if text_indices else (ids, [])

    def encode(self, text: str, max_tokens: int, add_special_tokens: bool = True) -> list[int]:
        """Return token ids. Raise ContextError if they exceed `max_tokens` while text remains."""
        text, ids = replace_surrogates(text), list[int]()
        if self._strip_pattern:
            text = self._strip_pattern.sub(r"\1", text)
        for token_run, offset in _WindowedEncoding(self.tokenizer, text).iter_token_runs():
            ids += token_run
            if len(ids) > max_tokens and offset < len(text):
                raise ContextError(
                    f"the prompt has about {len(ids) * len(text) // offset:,} tokens, and the "
                    f"context holds {max_tokens:,}"
                )
        if add_special_tokens:
            prefix, suffix = self._get_special_affixes(text)
            # The text may already start with the BOS token that the tokenizer adds.
            ids[:0] = prefix[:-1] if ids[:1] == prefix[-1:] else prefix
            ids += suffix
        return ids
