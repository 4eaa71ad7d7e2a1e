"""Memory layouts of tensors and KV pages, which the planner sizes and the kernels fill."""

from itertools import accumulate
from typing import NamedTuple

from flashstream.store.layouts import LANES, STRIPE, ceil_div, round_up

PAGE_TOKENS = 32


class Tensor(NamedTuple):
    """Rows of float32 (or of a backend's packed inputs), `stride` bytes apart."""

    address: int
    row_count: int
    width: int
    stride: int

    @staticmethod
    def get_stride(width: int) -> int:
        # Kernels write full stripes. The extra cache line spreads rows over the cache sets.
        return 4 * (round_up(width, STRIPE) + LANES)

    def slice_rows(self, start: int, count: int) -> "Tensor":
        return Tensor(self.address + start * self.stride, count, self.width, self.stride)

    def slice_last_rows(self, count: int) -> "Tensor":
        return self.slice_rows(self.row_count - count, count)

    def slice_columns(self, start: int, count: int) -> "Tensor":
        return Tensor(self.address + 4 * start, self.row_count, count, self.stride)

    def split_columns(self, *widths: int) -> list["Tensor"]:
        """Return consecutive column slices of `widths`, from column 0."""
        return list(map(self.slice_columns, accumulate(widths, initial=0), widths))


class Routes(NamedTuple):
    """Addresses of a routing decision. A use is one (token, expert) pair, and has a row."""

    top_k: int
    expert_indices: int  # int64 [token, rank]: the expert
    weights: int  # float32 [token, rank]
    row_indices: int  # int64 [token, rank]: the use's row
    token_indices: int  # int64 [row]: the use's token
    expert_offsets: int  # int64 [expert + 1]: each expert's first row
    # Lists of int64, each with its length first.
    active_experts: int  # the experts that have any rows
    up_experts: int  # those whose first product is next
    up_rows: int  # their rows
    down_experts: int  # those whose second product is next


def get_kv_page_bytes(kv_head_count: int, head_dim: int, kv_bits: int) -> int:
    """Return the size of one layer's KV page. If `kv_bits` is 8, each vector has a scale."""
    vector_bytes = round_up(head_dim, LANES) * kv_bits // 8 + (4 if kv_bits == 8 else 0)
    return kv_head_count * 2 * PAGE_TOKENS * vector_bytes


def get_row_bytes(width: int) -> int:
    """Return the size of a cached float16 row of `width` elements."""
    return 2 * round_up(width, LANES)


def get_row_page_bytes(width: int, tokens_per_row: int) -> int:
    """Return the size of a page of rows. A row is stored in the page of its last token."""
    return round_up(ceil_div(PAGE_TOKENS, tokens_per_row) * get_row_bytes(width), 64)
