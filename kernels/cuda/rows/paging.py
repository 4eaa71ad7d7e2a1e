"""Locating, inside a kernel, a span's tokens and its sequence's cached rows."""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.attention.heads import PAGE_TOKENS, load_span
from flashstream.store import layouts

LANES = tl.constexpr(layouts.LANES)


@triton.jit
def locate_tokens(span, pool_index, tokens):
    """Return whether the span has `tokens`, their rows, their lengths, and a pool's pages.

    A token's length is that of the sequence which ends with it.
    """
    row_count, start_row, position, pages = load_span(span, pool_index)
    return tokens < row_count, start_row + tokens, position + tokens + 1, pages


@triton.jit
def get_row_addresses(pages, page_offset, width, tokens_per_row, indices, mask):
    """Return the addresses of the float16 rows `indices` of a `RowCache`."""
    last_tokens = (indices + 1) * tokens_per_row - 1
    row_bytes = 2 * LANES * ((width + LANES - 1) // LANES)
    offsets = page_offset + last_tokens % PAGE_TOKENS // tokens_per_row * row_bytes
    page = tl.load(pages + last_tokens // PAGE_TOKENS, mask, 0)
    return page + offsets
