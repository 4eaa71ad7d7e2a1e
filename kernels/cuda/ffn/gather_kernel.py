"""The Triton kernel that copies scattered chunks from pinned RAM to VRAM."""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.runtime.pointers import to_aligned_pointer, to_pointer
from flashstream.store.layouts import SECTOR

SECTOR_WORDS = tl.constexpr(SECTOR // 4)


@triton.jit
def gather_chunks(
    target: tl.int64,
    sources: tl.int64,
    chunk_sectors: tl.int32,
    sector_count: tl.int32,
    K: tl.constexpr,
):
    """Copy `K` words at a time. `sources` has each chunk's address."""
    SECTORS: tl.constexpr = K // SECTOR_WORDS
    word, step = tl.arange(0, SECTOR_WORDS)[None, :], tl.num_programs(0) * SECTORS
    for start in range(tl.program_id(0) * SECTORS, sector_count, step):
        sector = tl.minimum(start + tl.arange(0, SECTORS), sector_count - 1)
        chunks = tl.load(to_pointer(sources, tl.int64) + sector // chunk_sectors)
        starts = to_aligned_pointer(chunks, tl.int32) + sector % chunk_sectors * SECTOR_WORDS
        targets = to_aligned_pointer(target, tl.int32) + sector * SECTOR_WORDS
        tl.store(targets[:, None] + word, tl.load(starts[:, None] + word))
