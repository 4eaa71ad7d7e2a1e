"""The buffers at the start of the VRAM arena, which the planner sizes and the GPU backend fills."""

from typing import NamedTuple

UPLOAD_SLOTS = 4
MIN_SCRATCH_BYTES = 4 << 20
COUNTER_COUNT = 16384  # int32, among the tables
STAGING_BYTES = 2 << 20  # of pinned RAM, for writes from memory that is not pinned


class VramBuffers(NamedTuple):
    """Sizes in bytes, in the arena's order. Each is a multiple of 512."""

    workspace: int  # which has a mirror in pinned RAM
    scratch: int  # for the temporaries of one operator
    spans: int  # for a pass's span tables, with the arrays that they point to
    tables: int  # for copies of vectors, lookup tables and address tables
    uploads: int  # `UPLOAD_SLOTS` slots, for dense weights and neurons that come from RAM
