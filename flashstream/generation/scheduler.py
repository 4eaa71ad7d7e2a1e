"""Decide how many tokens of each sequence a pass computes, and allocate their KV pages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from flashstream.decoder.decoder import ALL_OUTPUTS, Decoder
from flashstream.generation.prefix_cache import PrefixCache
from flashstream.generation.sequence import TokenSequence
from flashstream.generation.speculation import MAX_DRAFT_DEPTH
from flashstream.planning.layer_major import PassShape
from flashstream.planning.workspace import MAX_PASS_TOKENS
from flashstream.store.layouts import get_even_split_size

TokenCounts = dict[TokenSequence, int]


class PassScheduler:
    def __init__(self, decoder: Decoder, prefix_cache: PrefixCache) -> None:
        self._decoder, self._prefix_cache = decoder, prefix_cache
        self._active_sequences: list[TokenSequence] = []  # those that have a KV cache
        self._is_interrupted = False

    @contextmanager
    def recover_on_error(self) -> Iterator[None]:
        """Guard a change to KV state: after an exception, the next entry rebuilds the counts.

        KeyboardInterrupt can arrive between any two statements, so no handler could undo it.
        """
        try:
            if self._is_interrupted:
                self._active_sequences = active = [s for s in self._active_sequences if s.kv]
                self._prefix_cache.recover([sequence.kv for sequence in active if sequence.kv])
                self._is_interrupted = False
            yield
        except BaseException:
            self._is_interrupted = True
            raise

    def release(self, sequence: TokenSequence, cache_prefix: bool = True) -> None:
        """Release the KV cache of `sequence`, which resumes if it is scheduled again."""
        with self.recover_on_error():
            if kv := sequence.kv:
                sequence.kv = None
                self._active_sequences.remove(sequence)
                self._prefix_cache.release(kv, cache_prefix)

    def _must_repeat(self, sequence: TokenSequence) -> bool:
        """Return whether `sequence` needs a GPU's repeatable kernels. The CPU has no others."""
        plan = self._decoder.plan
        return bool(plan.gpu) and (sequence.has_seed or not plan.options.max_kl)

    def _prepare_sequence(self, sequence: TokenSequence) -> int:
        """Allocate pages and snapshots for `sequence`. Return its count of uncomputed tokens."""
        turn, history, kv = sequence.turn, sequence.history, sequence.kv
        if kv is None:
            self._active_sequences.append(sequence)
            reuse, is_repeatable = not sequence.is_scoring, self._must_repeat(sequence)
            sequence.kv = kv = self._prefix_cache.acquire(history, reuse, turn, is_repeatable)
            self._decoder.memory.release_workspace()
            if not sequence.stats.new_tokens:
                sequence.stats.reused_tokens = len(kv.tokens)
        kv.select_rope_scaling(len(history) > self._decoder.architecture.short_context)
        kv.allocate_pages(len(history))
        if turn and kv.window_size:
            turn.update_ring_snapshots(kv)
        if turn and kv.is_recurrent and sequence.stats.new_tokens:
            turn.update_state_snapshots(kv)
        self._prefix_cache.snapshot_windows(kv, len(history) + MAX_DRAFT_DEPTH)
        return len(history) - len(kv.tokens)

    def _schedule_layer_major(self, sequences: Sequence[TokenSequence]) -> PassShape | None:
        """Plan a layer-major prefill of the first sequence, unless it would stall a decode."""
        first, decoder = sequences[0], self._decoder
        if first.is_scoring or any(s.stats.new_tokens and not s.is_prefilling for s in sequences):
            return None
        pending_count = self._prepare_sequence(first)
        is_long = pending_count > decoder.get_max_pass_tokens()
        if not (is_long and (shape := decoder.plan_layer_major_pass(pending_count))):
            return None
        assert first.kv
        start, count = len(first.kv.tokens), get_even_split_size(pending_count, shape.token_count)
        for position in first.kv.snapshot_positions:  # its window must survive the pass
            if position > start and not first.kv.has_window(position, start + count):
                count = min(count, position - start + MAX_PASS_TOKENS)
        return replace(shape, token_count=count)

    def _schedule_tokens(self, sequences: Sequence[TokenSequence]) -> TokenCounts:
        """Schedule the decoding sequences first, and fill the pass with prompts in order."""
        counts: TokenCounts = {}
        get_max_tokens = self._decoder.get_max_pass_tokens  # falls as sequences allocate pages
        output_count = ALL_OUTPUTS if any(s.is_scoring for s in sequences) else len(sequences)
        for sequence in sorted(sequences, key=lambda sequence: not sequence.stats.new_tokens):
            if sum(counts.values()) >= get_max_tokens(output_count):
                break
            pending_count = self._prepare_sequence(sequence)
            counts[sequence] = get_even_split_size(pending_count, get_max_tokens(output_count))
            if counts[sequence] < pending_count:
                break  # a later prompt may share the prefix that this one has yet to compute
        capacity = get_max_tokens(output_count)
        for sequence, count in [*counts.items()]:
            counts[sequence] = min(count, capacity)
            capacity -= counts[sequence]
        return {sequence: count for sequence, count in counts.items() if count}

    def schedule(self, sequences: Sequence[TokenSequence]) -> tuple[TokenCounts, PassShape | None]:
        """Return the next pass's token counts, and its shape if it is a layer-major prefill."""
        self._prefix_cache.release_saved()
        if shape := self._schedule_layer_major(sequences):
            return {sequences[0]: shape.token_count}, shape
        return self._schedule_tokens(sequences), None
