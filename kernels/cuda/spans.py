"""Packing a pass's span tables, with the arrays that they point to, for one write to VRAM."""

import ctypes
import struct
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from flashstream.errors import FlashStreamError
from flashstream.kernels.cuda.runtime.context import CudaContext
from flashstream.kernels.span_table import SpanRecord
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.store.layouts import ceil_div

_RECORD = struct.Struct(f"{len(SpanRecord._fields)}q")


def upload_spans(context: CudaContext, tables: Sequence[np.ndarray], pool_count: int) -> list[int]:
    """As `Device.publish_spans`. The records come first, so their addresses never vary."""
    spans = [SpanRecord(*record) for table in tables for record in table.tolist()]
    start, records, arrays = context.spans.start, list[bytes](), list[bytes]()
    end = start + len(spans) * _RECORD.size

    def append_array(address: int, count: int) -> None:
        nonlocal end
        arrays.append(ctypes.string_at(address, 8 * count))
        end += 8 * count

    # The longest span of each block table comes last, and so sets the length to copy.
    longest = {s.block_table: s for s in sorted(spans, key=lambda s: s.position + s.row_count)}
    block_tables = {0: (0, 0)}  # the address and the stride in VRAM, by the address in RAM
    for address, span in longest.items():
        if address:
            page_count = ceil_div(span.position + span.row_count, PAGE_TOKENS)
            page_count = min(page_count, span.block_table_stride // 8)
            block_tables[address] = end, 8 * page_count
            for pool in range(pool_count):
                append_array(address + pool * span.block_table_stride, page_count)
    for span in spans:
        (address, stride), rows = block_tables[span.block_table], span.state_rows and end
        if rows:
            append_array(span.state_rows, span.state_row_count)
        record = span._replace(block_table=address, block_table_stride=stride, state_rows=rows)
        records.append(_RECORD.pack(*record))
    if end > context.spans.stop:
        raise FlashStreamError(
            f"the span tables need {end - start:,} bytes of VRAM, "
            f"and the plan has {len(context.spans):,}"
        )
    context.write(start, b"".join(records + arrays))
    return list(accumulate((table.nbytes for table in tables[:-1]), initial=start))
