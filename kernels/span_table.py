"""The span table: all that attention and recurrence kernels know about a pass's sequences.

A span is consecutive tokens of one sequence. The table has a `SpanRecord` for each span of a batch,
and is filled once per pass. A launch holds only the address of a record, which its kernel reads
when it runs. So one captured graph serves any sequences at any positions.
"""

from typing import NamedTuple


class SpanRecord(NamedTuple):
    """One row of the table, as int64 fields. Kernels read it after `Device.publish_spans`."""

    row_count: int  # first, so that the record's address is also a launch's task multiplier
    start_row: int  # in the batch's tensors
    position: int  # of the first token, in its sequence
    block_table: int  # the address of the sequence's int64 [pool, page] page addresses
    block_table_stride: int  # bytes from one pool to the next
    uses_long_rope: int
    # The remaining fields are set only for a recurrent model.
    scratch_state: int = 0  # the address of a buffer for one layer's state
    source_state: int = 0  # the address of the state before the span; 0 for a new sequence
    target_state: int = 0  # the address for the state after it; 0 if that is discarded
    state_rows: int = 0  # the address of the int64 rows that advance the state, in order
    state_row_count: int = 0


class SpanSlot(NamedTuple):
    """The address of a `SpanRecord`, and the bounds on its `row_count` in every replay."""

    address: int
    min_row_count: int
    max_row_count: int


def get_state_addresses(span: SpanRecord, offset: int) -> tuple[int, int]:
    """Return the source (0 for zeros) and the target of the part of a state at `offset` bytes."""
    source = span.source_state + offset if span.source_state else 0
    return source, span.target_state + offset if span.target_state else span.scratch_state
