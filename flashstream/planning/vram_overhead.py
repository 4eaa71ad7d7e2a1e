"""What a GPU run needs beside weights and the KV cache: CUDA's own memory, and the buffers."""

from flashstream.planning.extents import Extent, count_chunks
from flashstream.planning.requirements import MemoryRequirements
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.store.layouts import SECTOR, Table, ceil_div, round_up
from flashstream.store.roles import TableRole
from flashstream.store.vram_buffers import (
    COUNTER_COUNT,
    MIN_SCRATCH_BYTES,
    STAGING_BYTES,
    UPLOAD_SLOTS,
    VramBuffers,
)
from flashstream.systems.hardware import Gpu
from flashstream.utils.sizes import MIB

# An H100's context takes 526 MiB of VRAM for 132 multiprocessors, and 101 MiB of RAM. The rest is
# for kernels, graphs and page tables, and in RAM for cuda-bindings.
DRIVER_BYTES, DRIVER_BYTES_PER_MULTIPROCESSOR = 64 * MIB, 4 * MIB
GPU_LIBRARY_BYTES = 160 * MIB

MAX_WORKSPACE_BYTES, MAX_SCRATCH_BYTES, MAX_UPLOAD_SLOT_BYTES = 256 * MIB, 32 * MIB, 16 * MIB
# Each buffer grows by at most the spare VRAM divided by its divisor.
WORKSPACE_DIVISOR, SCRATCH_DIVISOR, UPLOAD_DIVISOR = 10, 32, 64

SPAN_TABLE_BYTES, SPAN_BYTES_PER_TOKEN = 256 << 10, 12
LOOKUP_TABLE_BYTES = 2 * MIB  # for every encoding's levels or grid, and a margin
TABLE_BYTES_PER_BUNDLE, TABLE_BYTES_PER_MATRIX = 9, 512  # addresses, and alignment
HOST_BYTES_PER_EXPERT, HOST_BYTES_PER_NEURON = 160, 16  # cache records and address tables

# Small tables that are resident in RAM, as the CPU needs them too. The backend has its own copy.
_HOST_ROLES = (TableRole.VECTORS, TableRole.FFN_SCALES, TableRole.PREDICTOR_BIAS)


def is_host_table(table: Table) -> bool:
    return table.role in _HOST_ROLES


def estimate_driver_bytes(gpu: Gpu) -> int:
    """Return the VRAM that CUDA takes outside the arena, most of it for threads' stacks."""
    return DRIVER_BYTES + DRIVER_BYTES_PER_MULTIPROCESSOR * gpu.multiprocessor_count


def estimate_host_bytes(requirements: MemoryRequirements, buffers: VramBuffers) -> int:
    """Return the RAM that the backend takes outside the RAM arena."""
    pinned_bytes = buffers.workspace + buffers.spans + buffers.uploads // 64 + 2 * STAGING_BYTES
    metadata_bytes = HOST_BYTES_PER_EXPERT * count_chunks(requirements.expert_tables)
    ffns = (table for table in requirements.tables if table.role is TableRole.FFN)
    metadata_bytes += HOST_BYTES_PER_NEURON * count_chunks(ffns)
    return GPU_LIBRARY_BYTES + pinned_bytes + metadata_bytes


def compute_span_bytes(requirements: MemoryRequirements, context: int) -> int:
    row_count = len(requirements.kv_layout.page_pools) * requirements.sequence_count
    nbytes = 8 * row_count * ceil_div(context, PAGE_TOKENS) + SPAN_BYTES_PER_TOKEN * context
    return round_up(SPAN_TABLE_BYTES + nbytes, SECTOR)


def _compute_table_bytes(requirements: MemoryRequirements) -> int:
    nbytes = 4 * COUNTER_COUNT + LOOKUP_TABLE_BYTES
    nbytes += sum(table.nbytes for table in requirements.resident_tables if is_host_table(table))
    nbytes += TABLE_BYTES_PER_MATRIX * sum(len(table.matrices) for table in requirements.tables)
    bundles = (t for t in requirements.tables if t.role in (TableRole.EXPERTS, TableRole.FFN))
    nbytes += TABLE_BYTES_PER_BUNDLE * count_chunks(bundles)
    return round_up(nbytes, SECTOR)


def _compute_min_upload_slot_bytes(requirements: MemoryRequirements) -> int:
    """A slot holds any one chunk, or a block of neurons with their scales."""
    tables = [*requirements.dense_tables, *(window.table for window in requirements.windows)]
    extents = (Extent(t, 0, t.block_chunks if t.role is TableRole.FFN else 1) for t in tables)
    return max((extent.nbytes for extent in extents), default=0)


def compute_min_buffers(
    requirements: MemoryRequirements, context: int | None, has_uploads: bool
) -> VramBuffers:
    """Without a `context`, the span tables hold the longest."""
    return VramBuffers(
        workspace=round_up(requirements.min_workspace_bytes, SECTOR),
        scratch=MIN_SCRATCH_BYTES,
        spans=compute_span_bytes(requirements, context or requirements.max_context),
        tables=_compute_table_bytes(requirements),
        uploads=UPLOAD_SLOTS * _compute_min_upload_slot_bytes(requirements) * has_uploads,
    )


def grow_buffers(
    requirements: MemoryRequirements, base: VramBuffers, spare_bytes: int, spare_ram_bytes: int
) -> VramBuffers:
    """Grow each buffer by a fraction of the spare VRAM, and of the spare RAM if it takes any."""

    def grow(nbytes: int, extra_bytes: int, max_bytes: int) -> int:
        return max(min(max_bytes, nbytes + extra_bytes) // SECTOR * SECTOR, nbytes)

    workspace_limit = min(requirements.prefill_workspace_bytes, MAX_WORKSPACE_BYTES)
    workspace_extra = min(spare_bytes // WORKSPACE_DIVISOR, spare_ram_bytes // 4)
    slot_extra = min(spare_bytes // UPLOAD_DIVISOR, spare_ram_bytes)
    slot_bytes = grow(base.uploads // UPLOAD_SLOTS, slot_extra, MAX_UPLOAD_SLOT_BYTES)
    return base._replace(
        workspace=grow(base.workspace, workspace_extra, workspace_limit),
        scratch=grow(base.scratch, spare_bytes // SCRATCH_DIVISOR, MAX_SCRATCH_BYTES),
        uploads=UPLOAD_SLOTS * slot_bytes if base.uploads else 0,
    )
