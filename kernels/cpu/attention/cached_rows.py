"""Rotating rows, pooling groups of them, and writing them to the cache. Each task is one token."""

import math
from typing import NamedTuple

from flashstream.kernels.cpu.attention.kv_pages import narrow_to_float16
from flashstream.kernels.cpu.attention.records import create_loader, get_pages, load_span
from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import FLOATS, I64, Value, Variable, as_int_pointer
from flashstream.kernels.optional_ops import RopeParams, RowCache
from flashstream.kernels.span_table import SpanRecord
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.store.layouts import LANES

_load_cache, _load_rope_params = create_loader(RowCache), create_loader(RopeParams)


class PagedRows(NamedTuple):
    """A `RowCache` in the pages of one sequence."""

    pages: int
    page_offset: int
    width: int
    tokens_per_row: int


@v.kernel_helper
def load_paged_rows(span: SpanRecord, record: int) -> PagedRows:
    pool_index, page_offset, width, tokens_per_row = _load_cache(record)
    return PagedRows(get_pages(span, pool_index), page_offset, width, tokens_per_row)


@v.kernel_helper
def get_row_address(rows: PagedRows, index: int) -> int:
    last_token = (index + 1) * rows.tokens_per_row - 1
    page = as_int_pointer(rows.pages)[last_token // PAGE_TOKENS] + rows.page_offset
    row_bytes = 2 * ((rows.width + LANES - 1) // LANES * LANES)
    return page + last_token % PAGE_TOKENS // rows.tokens_per_row * row_bytes


def rotate_rows(task: int, scratch: int, record: int, x: v.Strided, angles: int) -> None:
    head_count, head_stride, rotary_dim, is_interleaved, is_inverse = _load_rope_params(record)
    pair_count, cos_sin = rotary_dim // 2, v.as_float_pointer(angles + 4 * task * rotary_dim)
    step, distance = (2, 1) if is_interleaved else (1, pair_count)
    for head in range(head_count):
        values = v.as_float_pointer(v.get_row(x, task) + 4 * head * head_stride)
        for pair in range(pair_count):
            cos, sin = cos_sin[pair], cos_sin[pair_count + pair]
            sin = -sin if is_inverse else sin
            low, high = values[pair * step], values[pair * step + distance]
            values[pair * step] = low * cos - high * sin
            values[pair * step + distance] = high * cos + low * sin


@v.vectorised
def _store_row(x: Value, width: Value, row: Value) -> None:
    for index in v.loop(width, LANES):
        values = v.mask_lanes(v.load(FLOATS, x + index * 4), width - index)
        v.store(row + index * 2, narrow_to_float16(values))


def store_rows(task: int, scratch: int, slot: int, cache: int, x: v.Strided) -> None:
    span = load_span(slot)
    rows, length = load_paged_rows(span, cache), span.position + task + 1
    if length % rows.tokens_per_row == 0:
        row = get_row_address(rows, length // rows.tokens_per_row - 1)
        _store_row(v.get_row(x, span.start_row + task), rows.width, row)


@v.vectorised
def _average_rows(members: Value, count: Value, size: Value, y: Value) -> None:
    """`members` has two addresses for each row: of its values, and one that is unused here."""
    for index in v.loop(size, LANES):
        total = Variable(v.constant(FLOATS, 0))
        for member in v.loop(count):
            total.set(total.get() + v.load_float16(v.load(I64, members + 16 * member) + index * 2))
        v.store(y + index * 4, total.get() / count.cast("sitofp", v.F32))


@v.vectorised
def _sum_gated_rows(members: Value, count: Value, size: Value, gates: Value, y: Value) -> None:
    """`members` has two addresses for each row: of its values, and of its gates' biases.

    `gates` is the offset from a row's values to its gates, in bytes.
    """
    for index in v.loop(size, LANES):

        def load_value_and_gate(member: Value, index: Value = index) -> tuple[Value, Value]:
            values, biases = (v.load(I64, members + 16 * member + offset) for offset in (0, 8))
            gate = v.load_float16(values + gates + index * 2)
            return v.load_float16(values + index * 2), gate + v.load(FLOATS, biases + index * 4)

        max_gate, weight_sum, total = (Variable(v.constant(FLOATS, n)) for n in (-math.inf, 0, 0))
        for member in v.loop(count):
            max_gate.set(v.maximum(max_gate.get(), load_value_and_gate(member)[1]))
        for member in v.loop(count):
            value, gate = load_value_and_gate(member)
            weight = v.exp(gate - max_gate.get())
            weight_sum.set(weight_sum.get() + weight)
            total.set(v.fma(weight, value, total.get()))
        v.store(y + index * 4, total.get() / weight_sum.get())


class _Pooling(NamedTuple):
    size: int
    group_size: int
    is_overlapped: int
    biases: int  # 0 for the mean
    bias_stride: int


def pool_rows(
    task: int, scratch: int, slot: int, cache: int, y: v.Strided, pooling: _Pooling
) -> None:
    span, (size, group_size, is_overlapped, biases, bias_stride) = load_span(slot), pooling
    length, out = span.position + task + 1, v.get_row(y, span.start_row + task)
    if length % group_size:
        for index in range(size):
            v.as_float_pointer(out)[index] = 0
        return
    inputs, members, count = load_paged_rows(span, cache), as_int_pointer(scratch), 0
    for token in range(max(length - group_size * (1 + is_overlapped), 0), length):
        # A token's first values are for the next group, and its second for its own.
        column = size if is_overlapped and token >= length - group_size else 0
        members[2 * count] = get_row_address(inputs, token) + 2 * column
        members[2 * count + 1] = biases + token % group_size * bias_stride + 4 * column
        count += 1
    if biases:
        _sum_gated_rows(scratch, count, size, 2 * size * (1 + is_overlapped), out)
    else:
        _average_rows(scratch, count, size, out)
