"""The memory that the VRAM tier shares with `split_experts`, which assigns a layer's misses.

Times are in seconds, by the host's clock.
"""

import ctypes
from ctypes import c_double, c_int64
from typing import NamedTuple


class ExpertTransfer(ctypes.Structure):
    """An expert's copies between the tiers. A number is that of a `CopyQueue`."""

    _fields_ = (
        # These three are valid while the expert is `LOADING` in VRAM.
        ("slot_address", c_int64),
        ("upload_number", c_int64),
        ("upload_end_time", c_double),  # estimated, or 0 once it is known to have ended
        ("download_number", c_int64),  # 0 unless it is being copied back to RAM
    )


class SplitState(ctypes.Structure):
    _fields_ = (
        # Inputs.
        ("time", c_double),
        ("link_idle_time", c_double),  # when the queued uploads will have ended
        ("upload_s", c_double),  # for one expert
        ("cpu_s", c_double),  # at least, for one expert
        ("cpu_row_s", c_double),  # for each of its rows, if that takes longer
        ("cpu_fraction", c_double),  # of the misses in RAM, or negative to go by the times
        # Outputs, which accumulate over the splits of one batch in one layer.
        ("cpu_count", c_int64),
        ("cpu_row_count", c_int64),
        ("promoted_expert", c_int64),  # the most used of the CPU's that is not in VRAM, or -1
        ("prefetched_count", c_int64),  # of the GPU's, those whose upload had started
        ("upload_number", c_int64),  # the last of those in `uploaded_addresses`, or 0
        ("upload_end_time", c_double),  # of that upload
    )


class SplitTable(NamedTuple):
    """One layer's arrays, by address. A list is int64, with its length first."""

    expert_count: int
    state: int
    vram_records: int  # `EXPERT_RECORD` [expert]
    ram_records: int
    transfers: int  # `ExpertTransfer` [expert]
    missing: int  # the list of experts to assign. Those that must first be read remain in it
    demanded: int  # output list: those to upload now
    uploaded_addresses: int  # output int64 [expert]: the slots of those whose upload had started
    host_experts: int  # output int32 [expert]: 1 for those of the CPU
