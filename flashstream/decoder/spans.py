"""The tokens of a pass."""

from collections.abc import Sequence
from typing import NamedTuple

from flashstream.decoder.kv_cache import KvCache


class Span(NamedTuple):
    """Consecutive tokens of a sequence, which replace its cached tokens from `start` on.

    Spans run in order, so a tree of tokens is its branches listed depth first. If a span
    `is_speculative`, a recurrent model computes its logits, and keeps at most the last branch's
    state.
    """

    kv: KvCache
    start: int
    tokens: Sequence[int]
    is_speculative: bool = False


class SpanHistory(NamedTuple):
    """The tokens just before a span."""

    tokens: list[int]  # at most `lookback`
    parent_distance: int  # rows back to the last of them, or 0 if an earlier pass had it


def get_span_histories(spans: Sequence[Span], lookback: int) -> list[SpanHistory]:
    """Return up to `lookback` tokens before each span. Call it after `KvCache.prepare_write`."""
    # By sequence: a position, and from there on each token of its latest branch, with its row.
    branches: dict[KvCache, tuple[int, list[tuple[int, int | None]]]] = {}
    histories, row = [], 0
    for kv, start, tokens, _ in spans:
        if kv not in branches:
            branch_start = max(len(kv.tokens) - lookback, 0)
            branches[kv] = branch_start, [(token, None) for token in kv.tokens[branch_start:]]
        branch_start, branch = branches[kv]
        del branch[start - branch_start :]
        parent = branch[-1][1] if branch else None
        preceding = [token for token, _ in branch[-lookback:]]
        histories.append(SpanHistory(preceding, 0 if parent is None else row - parent))
        branch += zip(tokens, range(row, row + len(tokens)), strict=True)
        row += len(tokens)
    return histories


def get_last_tokens(spans: Sequence[Span], count: int) -> list[Span]:
    skipped, last_spans = sum(len(span.tokens) for span in spans) - count, []
    for kv, start, tokens, is_speculative in spans:
        if skipped < len(tokens):
            last_spans.append(Span(kv, start + skipped, tokens[skipped:], is_speculative))
        skipped = max(skipped - len(tokens), 0)
    return last_spans


def split_into_batches(spans: Sequence[Span], size: int) -> list[list[Span]]:
    """Split `spans` so that each batch but the last has `size` tokens."""
    batches: list[list[Span]] = []
    capacity = 0
    for kv, start, tokens, is_speculative in spans:
        offset = 0
        while offset < len(tokens):
            if not capacity:
                batches.append([])
                capacity = size
            part = tokens[offset : offset + capacity]
            batches[-1].append(Span(kv, start + offset, part, is_speculative))
            offset, capacity = offset + len(part), capacity - len(part)
    return batches
