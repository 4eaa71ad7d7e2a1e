"""Run passes: schedule tokens, build the decoder's input, execute it, and sample.

Any number of sequences share a pass, and each gets the tokens that it would get alone.
"""

import time
from collections.abc import Callable, Sequence

from flashstream.decoder.decoder import Decoder
from flashstream.generation.agent_turn import get_next_snapshot_position
from flashstream.generation.inputs import build_spans
from flashstream.generation.prefix_cache import PrefixCache
from flashstream.generation.reservations import MemoryReservations
from flashstream.generation.scheduler import PassScheduler, TokenCounts
from flashstream.generation.sequence import TokenSequence
from flashstream.generation.speculation import MAX_DRAFT_DEPTH, Speculator
from flashstream.planning.layer_major import PassShape
from flashstream.utils.progress import ProgressCallback, ignore_progress


class Engine:
    """Not thread-safe: its callers serialize `step`, `release` and changes to `reservations`."""

    def __init__(
        self, decoder: Decoder, prefix_cache: PrefixCache, speculator: Speculator | None
    ) -> None:
        self._decoder, self.prefix_cache, self._speculator = decoder, prefix_cache, speculator
        self._scheduler = PassScheduler(decoder, prefix_cache)
        self.reservations = MemoryReservations(decoder, self._scheduler)
        self.release = self._scheduler.release

    def _create_layer_callback(
        self, token_counts: TokenCounts, progress: ProgressCallback
    ) -> Callable[[int], None] | None:
        """Report the prefill progress of the sequence that has the most tokens in the pass."""
        sequence = max(token_counts, key=token_counts.__getitem__)
        is_decoding = sequence.stats.new_tokens and not sequence.is_prefilling
        if progress is ignore_progress or is_decoding:
            return None
        assert sequence.kv
        start, layer_count = len(sequence.kv.tokens), len(self._decoder.architecture.layers)
        reused_count = 0 if sequence.stats.new_tokens else sequence.stats.reused_tokens

        def on_layer(layer: int) -> None:
            end = start + token_counts[sequence] * (layer + 1) // layer_count
            sequence.prefill_progress = end
            progress("Reading the prompt", end - reused_count, len(sequence.history) - reused_count)

        return on_layer

    def _run_pass(
        self, counts: TokenCounts, shape: PassShape | None, progress: ProgressCallback
    ) -> None:
        spans, output_counts = build_spans(counts)
        on_layer = self._create_layer_callback(counts, progress)
        logits = self._decoder.forward(spans, sum(output_counts), on_layer, shape=shape)
        for sequence, output_count in zip(counts, output_counts, strict=True):
            if output_count:
                sequence.consume_logits(logits[:output_count])
            logits = logits[output_count:]

    def _try_speculate(self, sequence: TokenSequence, token_count: int) -> bool:
        """Run a speculative pass, if `token_count` tokens complete the history of `sequence`."""
        kv, history, length = sequence.kv, sequence.history, len(sequence.history)
        assert kv
        is_decoding = sequence.stats.new_tokens and token_count <= MAX_DRAFT_DEPTH + 1
        if not (self._speculator and is_decoding and len(kv.tokens) + token_count == length):
            return False
        max_tokens = sequence.remaining_token_count
        if not kv.uses_long_rope:
            max_tokens = min(max_tokens, self._decoder.architecture.short_context - length + 1)
        if sequence.turn and kv.is_recurrent:  # a snapshot needs a pass that ends at its position
            max_tokens = min(max_tokens, max(get_next_snapshot_position(length) - length, 1))
        sampler, end_tokens = sequence.sampler, sequence.end_tokens
        tokens = self._speculator.generate_tokens(kv, history, sampler, max_tokens, end_tokens)
        sequence.append_tokens(tokens)
        return True

    def step(
        self, sequences: Sequence[TokenSequence], progress: ProgressCallback = ignore_progress
    ) -> None:
        """Run one pass for the unfinished `sequences`. A single sequence may speculate."""
        decoder, weights, start_time = self._decoder, self._decoder.weights, time.perf_counter()
        reader, cache, start_pass = weights.reader, weights.prefetcher.stats, decoder.pass_count
        start_read, start_use, start_miss = reader.read_bytes, cache.used_bytes, cache.missed_bytes
        with self._scheduler.recover_on_error():
            counts, shape = self._scheduler.schedule(sequences)
            decoder.device.set_repeatable(any(s.kv and s.kv.is_repeatable for s in counts))
            phases = [(sequence.stats, bool(sequence.stats.new_tokens)) for sequence in counts]
            is_single = len(sequences) == 1 and not shape
            if not (is_single and self._try_speculate(sequences[0], counts[sequences[0]])):
                self._run_pass(counts, shape, progress)
        elapsed_s, read_bytes = time.perf_counter() - start_time, reader.read_bytes - start_read
        for stats, is_decode in phases:
            stats.read_bytes += read_bytes
            if is_decode:
                stats.decode_s += elapsed_s
                stats.decode_passes += decoder.pass_count - start_pass
                stats.decode_read_bytes += read_bytes
                stats.decode_used_bytes += cache.used_bytes - start_use
                stats.decode_missed_bytes += cache.missed_bytes - start_miss
            else:
                stats.prefill_s += elapsed_s
