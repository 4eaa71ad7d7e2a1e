"""Compute tokens into a KV cache that the caller owns, without the scheduler."""

from collections.abc import Iterator

import numpy as np

from flashstream.decoder.decoder import ALL_OUTPUTS, Decoder
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.probe import NO_PROBE, Probe
from flashstream.decoder.spans import Span
from flashstream.store.layouts import get_even_split_size


def prefill(
    decoder: Decoder,
    kv: KvCache,
    tokens: list[int],
    all_outputs: bool = False,
    probe: Probe = NO_PROBE,
) -> Iterator[np.ndarray]:
    """Compute the `tokens` that `kv` lacks, and yield each pass's logits."""
    kv.select_rope_scaling(len(tokens) > decoder.architecture.short_context)
    kv.allocate_pages(len(tokens))
    max_tokens = decoder.get_max_pass_tokens(ALL_OUTPUTS if all_outputs else 1)
    chunk_size = get_even_split_size(len(tokens) - len(kv.tokens), max_tokens)
    for start in range(len(kv.tokens), len(tokens), chunk_size):
        chunk = tokens[start : start + chunk_size]
        output_count = len(chunk) if all_outputs else int(start + chunk_size >= len(tokens))
        yield decoder.forward([Span(kv, start, chunk)], output_count, probe=probe)
