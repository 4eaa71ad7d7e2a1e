"""Load a sample, and run tokens through it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from flashstream.assembly import assemble_decoder, load_kernels
from flashstream.decoder.decoder import Decoder
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span
from flashstream.gpu import precompile
from flashstream.planning.plan import Plan
from flashstream.planning.stored_model import StoredModel
from flashstream.systems import machine

ZIPF_EXPONENT = 1.2


class SampleRun:
    """One sequence of random tokens, which recur about as often as those of a text."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self._kv = decoder, KvCache(decoder.pools)
        self._token_ids = np.random.default_rng(0).permutation(decoder.architecture.vocab_size)
        self._random = np.random.default_rng(1)

    def restart(self) -> None:
        """Start a new sequence, which draws the same tokens. The weight caches keep their state."""
        self._kv.trim(0)
        self._random = np.random.default_rng(1)

    def draw_tokens(self, count: int) -> list[int]:
        ranks = self._random.zipf(ZIPF_EXPONENT, count) % len(self._token_ids)
        return self._token_ids[ranks].tolist()

    def forward(self, tokens: list[int], output_count: int) -> np.ndarray:
        """Append `tokens` to the sequence, which restarts if they would exceed the context."""
        if len(self._kv.tokens) + len(tokens) > self.decoder.plan.context:
            self._kv.trim(0)
        return self.decoder.forward([Span(self._kv, len(self._kv.tokens), tokens)], output_count)


@contextmanager
def open_sample_run(stored: StoredModel, plan: Plan, compile_bytes: int) -> Iterator[SampleRun]:
    """Compile the kernels within `compile_bytes` of RAM, and load the sample `stored`."""
    cubin_names = []
    if plan.gpu:
        compile_plan = replace(plan, options=replace(plan.options, budget=compile_bytes))
        cubin_names = precompile.precompile_kernels(stored, compile_plan, lambda message: None)
    library = load_kernels(stored, plan.options.kv_bits)
    machine.release_startup_memory()
    with ExitStack() as cleanup:
        decoder = assemble_decoder(stored, plan, library, cleanup, cubin_names)
        decoder.weights.preload()
        yield SampleRun(decoder)
