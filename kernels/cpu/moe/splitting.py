"""The kernel that divides the experts that VRAM lacks between the CPU and the GPU."""

from typing import Any

from flashstream.kernels.cpu.codegen.vector import as_int32_pointer, as_int_pointer, kernel_helper
from flashstream.kernels.cpu.moe.arrays import (
    append_item,
    get_expert,
    get_split_state,
    get_transfer,
    insert_sorted,
)
from flashstream.kernels.expert_split import SplitTable
from flashstream.kernels.expert_table import LOADED, LOADING

_UPLOADING_KEY = 1 << 62  # above any row count


@kernel_helper
def _is_uploading(table: Any, expert: int) -> bool:
    return get_expert(table.vram_records, expert).load_state == LOADING


@kernel_helper
def _assign_to_gpu(table: Any, expert: int) -> None:
    if not _is_uploading(table, expert):
        append_item(table.demanded, expert)
        return
    state, transfer = get_split_state(table.state, 0), get_transfer(table.transfers, expert)
    as_int_pointer(table.uploaded_addresses)[expert] = transfer.slot_address
    state.prefetched_count += 1
    if transfer.upload_number > state.upload_number:
        state.upload_number = transfer.upload_number
        state.upload_end_time = transfer.upload_end_time


@kernel_helper
def _assign_to_cpu(table: Any, expert: int, row_count: int) -> None:
    state = get_split_state(table.state, 0)
    as_int32_pointer(table.host_experts)[expert] = 1
    state.cpu_count += 1
    state.cpu_row_count += row_count
    best, count = state.promoted_expert, get_expert(table.ram_records, expert).slow_count
    is_best = best < 0 or count > get_expert(table.ram_records, best).slow_count
    if is_best and not _is_uploading(table, expert):
        state.promoted_expert = expert


@kernel_helper
def _rank_ram_hits(table: Any, offsets: Any, hits: Any, keys: Any) -> int:
    """Move the `missing` experts in RAM to `hits`, the best for the GPU first. Return their count.

    Those that are being uploaded come first, and then those of the most rows.
    """
    missing, hit_count = as_int_pointer(table.missing), 0
    missing_count, missing[0] = missing[0], 0
    for index in range(1, 1 + missing_count):
        expert = missing[index]
        transfer, is_uploading = get_transfer(table.transfers, expert), _is_uploading(table, expert)
        if get_expert(table.ram_records, expert).load_state == LOADED:
            row_count = offsets[expert + 1] - offsets[expert]
            key = _UPLOADING_KEY - transfer.upload_number if is_uploading else row_count
            hit_count = insert_sorted(hits, keys, hit_count, missing_count, expert, key)
        elif is_uploading or transfer.download_number:
            _assign_to_gpu(table, expert)
        else:
            append_item(table.missing, expert)
    return hit_count


def split_experts(
    task: int, scratch: int, expert_offsets: int, cpu_experts: int, is_first: int, table: SplitTable
) -> None:
    """Assign each expert to the side that would finish it sooner, and list the CPU's."""
    state, offsets = get_split_state(table.state, 0), as_int_pointer(expert_offsets)
    if is_first:
        for expert in range(table.expert_count):
            as_int_pointer(table.uploaded_addresses)[expert] = 0
            as_int32_pointer(table.host_experts)[expert] = 0
        state.cpu_count = state.cpu_row_count = state.prefetched_count = state.upload_number = 0
        state.promoted_expert, state.upload_end_time = -1, 0.0
    as_int_pointer(cpu_experts)[0] = as_int_pointer(table.demanded)[0] = 0
    hits, keys = as_int_pointer(scratch), as_int_pointer(scratch + 8 * table.expert_count)
    start, end = 0, _rank_ram_hits(table, offsets, hits, keys)
    forced_gpu_count = end - int(state.cpu_fraction * end)
    cpu_time, link_time = state.time, max(state.time, state.link_idle_time)
    while start < end:
        first, last = hits[start], hits[end - 1]
        row_count = offsets[last + 1] - offsets[last]
        cpu_end_time = cpu_time + max(state.cpu_s, row_count * state.cpu_row_s)
        upload_end_time = link_time + state.upload_s
        if _is_uploading(table, first):
            upload_end_time = get_transfer(table.transfers, first).upload_end_time
        is_forced = state.cpu_fraction >= 0
        if end > forced_gpu_count if is_forced else cpu_end_time < upload_end_time:
            _assign_to_cpu(table, last, row_count)
            append_item(cpu_experts, last)
            end, cpu_time = end - 1, cpu_end_time
        else:
            _assign_to_gpu(table, first)
            start, link_time = start + 1, max(link_time, upload_end_time)
