"""Locating, inside a kernel, a span's recurrent state and the rows that advance it."""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.runtime.pointers import to_pointer
from flashstream.kernels.span_table import SpanRecord

SCRATCH_STATE, SOURCE_STATE, TARGET_STATE, STATE_ROWS, STATE_ROW_COUNT = (
    tl.constexpr(SpanRecord._fields.index(name))
    for name in ("scratch_state", "source_state", "target_state", "state_rows", "state_row_count")
)


@triton.jit
def load_segment(span, layer_offset, start, max_count):
    """Return the source state (0 for zeros), the target, a pointer to row indices, and their count.

    A segment is up to `max_count` of the `state_rows`, from `start`. It continues from the state
    that the previous one left in the target. Its count is not positive if it is past their end.
    """
    record = to_pointer(span, tl.int64)
    source, target = tl.load(record + SOURCE_STATE), tl.load(record + TARGET_STATE)
    target = tl.where(target != 0, target + layer_offset, tl.load(record + SCRATCH_STATE))
    source = tl.where(start > 0, target, tl.where(source != 0, source + layer_offset, 0))
    rows = to_pointer(tl.load(record + STATE_ROWS), tl.int64) + start
    count = tl.minimum(tl.load(record + STATE_ROW_COUNT).to(tl.int32) - start, max_count)
    return source, target, rows, count
