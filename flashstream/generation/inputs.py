"""Turn scheduled tokens and draft trees into the decoder's input spans."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span
from flashstream.generation.sequence import TokenSequence


def build_spans(token_counts: Mapping[TokenSequence, int]) -> tuple[list[Span], list[int]]:
    """Return the spans of a pass, and how many rows of logits each sequence needs.

    Spans end at snapshot positions. Those that need logits come last, in the sequences' order.
    """
    spans, output_spans, output_counts = list[Span](), list[Span](), []
    for sequence, token_count in token_counts.items():
        kv, history = sequence.kv, sequence.history
        assert kv
        start, end = len(kv.tokens), len(kv.tokens) + token_count
        output_counts.append(token_count if sequence.is_scoring else int(end == len(history)))
        output_start = end - output_counts[-1]
        snapshots = (position for position in kv.snapshot_positions if start < position < end)
        for span_start, span_end in pairwise(sorted({start, output_start, end, *snapshots})):
            span = Span(kv, span_start, history[span_start:span_end])
            (output_spans if span_start >= output_start else spans).append(span)
    return spans + output_spans, output_counts


def build_tree_spans(kv: KvCache, start: int, nodes: Sequence[tuple[int, ...]]) -> list[Span]:
    """`nodes` are in depth-first order. Each is its path of tokens from position `start`."""
    spans: list[Span] = []
    for index, node in enumerate(nodes):
        if index and node[:-1] == nodes[index - 1]:
            spans[-1] = spans[-1]._replace(tokens=[*spans[-1].tokens, node[-1]])
        else:
            spans.append(Span(kv, start + len(node) - 1, node[-1:], is_speculative=True))
    return spans
