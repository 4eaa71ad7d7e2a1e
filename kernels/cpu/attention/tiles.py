"""The inner loops of attention: a few queries' scores, softmax, and weighted sum of values."""

from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

from llvmlite import ir

from flashstream.kernels.cpu.attention.kv_pages import load_cached
from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.targets import Target
from flashstream.kernels.cpu.codegen.vector import F32, I64, Value, Variable
from flashstream.kernels.cpu.runtime.abi import CACHE_LINE_BYTES, KEY_BLOCK
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.store.layouts import LANES

MIN_EXPONENT = -60.0  # smaller exponents give weights of zero: products with subnormals are slow
SCORE_BYTES = 4 * KEY_BLOCK + CACHE_LINE_BYTES  # for each query
MAX_SCORE, WEIGHT_SUM, ACCUMULATOR = 0, 4, CACHE_LINE_BYTES  # offsets in a query's running state

Sums = list[list[Variable]]  # [query][register]


class PageKeys(NamedTuple):
    """One head's keys in a page."""

    keys: Any
    head_dim: Any
    scales_offset: Any  # from `keys`
    next_keys: Any  # to prefetch
    values: Any  # to prefetch


class BlockValues(NamedTuple):
    """One head's values in a block of pages."""

    pages: Any
    offset: Any  # in each page
    token_count: Any
    padded_dim: Any  # the head's size, rounded up to whole vectors
    prefetch_pages: Any
    prefetch_offset: Any


class AttentionTiles:
    """Emits the inner loops, each unrolled for `count` queries."""

    def __init__(self, bits: int, target: Target) -> None:
        self.bits, self.item_bytes, self.target, self.lanes = bits, bits // 8, target, target.lanes
        self.floats = ir.VectorType(F32, target.lanes)

    def _get_register_width(self, count: int, max_width: int) -> int:
        """Return how many floats of each query's sums fit in registers at once."""
        registers = self.target.accumulator_count // count
        return min(self.lanes << registers.bit_length() - 1, max_width)

    def _accumulate_products(self, sums: Sums, cached: Value, factors: list[Value]) -> None:
        step = self.lanes * self.item_bytes
        parts = [load_cached(self.bits, cached + i * step, self.lanes) for i in range(len(sums[0]))]
        for totals, address in zip(sums, factors, strict=True):
            factor = v.broadcast(v.load(F32, address), self.lanes)
            for total, part in zip(totals, parts, strict=True):
                total.set(self.target.pin_value(v.fma(part, factor, total.get())))

    def emit_scores(self, count: int, queries: Value, page: PageKeys, out: Value) -> None:
        width, stride = self._get_register_width(count, PAGE_TOKENS), PAGE_TOKENS * self.item_bytes
        addresses = [v.load(I64, queries + 8 * query) for query in range(count)]
        for part, start in enumerate(range(0, PAGE_TOKENS, width)):
            slots = range(start, start + width, self.lanes)
            sums = [[Variable(v.constant(self.floats, 0)) for _ in slots] for _ in addresses]
            prefetched = [page.next_keys, page.values][part :: PAGE_TOKENS // width]
            for index in v.loop(page.head_dim):
                for address in prefetched:
                    v.prefetch(address + index * stride)
                keys = page.keys + index * stride + start * self.item_bytes
                self._accumulate_products(sums, keys, [query + index * 4 for query in addresses])
            for query, totals in enumerate(sums):
                for slot, total in zip(slots, totals, strict=True):
                    score = total.get()
                    if self.bits == 8:
                        score *= v.load(self.floats, page.keys + page.scales_offset + slot * 4)
                    v.store(out + (query * SCORE_BYTES + slot * 4), score)

    def _exponentiate(self, exponent: Value) -> Value:
        return v.select(exponent < MIN_EXPONENT, exponent.coerce(0), v.exp_unbounded(exponent))

    def emit_softmax(
        self, scores: Value, length: Value, scale: Value, state: Value, padded_dim: Value
    ) -> None:
        """Convert a block's `scores` to weights, and rescale the `state` of the earlier blocks."""
        parts = range(0, PAGE_TOKENS * 4, 4 * self.lanes)
        old_max = v.broadcast(v.load(F32, state + MAX_SCORE), self.lanes)
        lane_max, total = Variable(old_max), Variable(old_max.coerce(0))
        for page in v.loop(length * 4, PAGE_TOKENS * 4):
            scaled = [v.load(self.floats, scores + page + part) * scale for part in parts]
            lane_max.set(v.maximum(lane_max.get(), reduce(v.maximum, scaled)))
        new_max = old_max.coerce(v.reduce_lanes([lane_max.get()], v.maximum)[0])
        for page in v.loop(length * 4, PAGE_TOKENS * 4):
            for address in (scores + page + part for part in parts):
                weights = self._exponentiate(v.load(self.floats, address) * scale - new_max)
                v.store(address, weights)
                total.set(total.get() + weights)
        rescale, block_sum = self._exponentiate(old_max - new_max), v.reduce_lanes([total.get()])[0]
        v.store(state + MAX_SCORE, new_max[0])
        v.store(state + WEIGHT_SUM, v.load(F32, state + WEIGHT_SUM) * rescale[0] + block_sum)
        for offset in v.loop(padded_dim * 4, 4 * self.lanes):
            address = state + ACCUMULATOR + offset
            v.store(address, v.load(self.floats, address) * rescale)

    def emit_weight_scaling(self, weights: Value, scales: Value) -> None:
        """Multiply a page's `weights` by the `scales` of its 8-bit values."""
        for offset in range(0, PAGE_TOKENS * 4, 4 * self.lanes):
            scaled = v.load(self.floats, weights + offset) * v.load(self.floats, scales + offset)
            v.store(weights + offset, scaled)

    def _iterate_accumulators(
        self, count: int, states: Value, padded_dim: Value
    ) -> Iterator[tuple[Value, Sums]]:
        """Emit loops over a head's dimensions, as many at a time as fit in registers.

        Yields the first dimension and the loaded accumulators, which are stored after the body.
        """
        bases = [states + (padded_dim * 4 + ACCUMULATOR) * q + ACCUMULATOR for q in range(count)]

        def load_and_store(column: Value, width: int) -> Iterator[tuple[Value, Sums]]:
            offsets = [(column + lane) * 4 for lane in range(0, width, self.lanes)]
            sums = [[Variable(v.load(self.floats, base + o)) for o in offsets] for base in bases]
            yield column, sums
            for base, totals in zip(bases, sums, strict=True):
                for offset, total in zip(offsets, totals, strict=True):
                    v.store(base + offset, total.get())

        max_width = self._get_register_width(count, 64)
        wide_end = padded_dim // max_width * max_width
        for column in v.loop(wide_end, max_width):
            yield from load_and_store(column, max_width)
        for column in v.loop(padded_dim - wide_end, LANES) if max_width > LANES else ():
            yield from load_and_store(wide_end + column, LANES)

    def _add_values(self, sums: Sums, weights: Value, head: BlockValues, start: Value) -> None:
        part_bytes = len(sums[0]) * self.lanes * self.item_bytes
        for token in v.loop(head.token_count, PAGE_TOKENS):
            entry = token // PAGE_TOKENS * 8
            values = v.load(I64, head.pages + entry) + head.offset + start * self.item_bytes
            # Each range of dimensions prefetches a contiguous part of a later page.
            prefetched = v.load(I64, head.prefetch_pages + entry) + head.prefetch_offset
            prefetched += start * (PAGE_TOKENS * self.item_bytes)
            for slot in v.loop(v.minimum(head.token_count - token, PAGE_TOKENS)):
                for offset in range(0, part_bytes, CACHE_LINE_BYTES):
                    v.prefetch(prefetched + slot * part_bytes + offset)
                weight = weights + (token + slot) * 4
                factors = [weight + query * SCORE_BYTES for query in range(len(sums))]
                cached = values + slot * head.padded_dim * self.item_bytes
                self._accumulate_products(sums, cached, factors)

    def emit_weighted_sum(
        self, count: int, weights: Value, head: BlockValues, states: Value
    ) -> None:
        for column, sums in self._iterate_accumulators(count, states, head.padded_dim):
            self._add_values(sums, weights, head, column)
