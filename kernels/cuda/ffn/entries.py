"""The table through which the FFN kernels locate neurons: an int64 entry for each slot.

An entry's low word has a neuron's index and `EMPTY_FLAG`, and its high word the offset of its chunk
in the VRAM arena. An empty slot repeats a neuron of its run, so kernels need not mask their loads.
"""

from typing import NamedTuple

import numpy as np

from flashstream.store.layouts import GROUP, round_up

EMPTY_FLAG = 1 << 30
OFFSET_UNIT = 128  # bytes
TABLE_BYTES = 2 << 20  # at the start of the scratch buffer, for the tables of one launch


class SlotTable(NamedTuple):
    entries: int  # an address in VRAM
    slot_count: int  # a multiple of `GROUP`
    scale_table: int  # the address of the int32 offset of each block's side scales
    run_length: int  # of slots that share their scales


def get_group_ranks(groups: np.ndarray) -> np.ndarray:
    """Return each element's index among those equal to it. `groups` ascends."""
    return np.arange(len(groups)) - groups.searchsorted(groups)


def _pad_entries(entries: np.ndarray) -> np.ndarray:
    padding = np.full(round_up(len(entries), GROUP) - len(entries), entries[-1] | EMPTY_FLAG)
    return np.concatenate([entries, padding])


def build_entries(
    offsets: np.ndarray, neurons: np.ndarray, group_size: int = 1, run_length: int = 1
) -> np.ndarray:
    """Return a multiple of `GROUP` entries for `neurons`, which ascend.

    Each aligned run of `run_length` slots has neurons of only one group of `group_size`. If the two
    are equal, a neuron's index in its run does not depend on which others are present.
    """
    entries = offsets // OFFSET_UNIT << 32 | neurons
    if run_length == 1:
        return _pad_entries(entries)
    groups = neurons // group_size
    ranks = get_group_ranks(groups)
    starts_run = ranks % run_length == 0
    padded = np.repeat(entries[starts_run] | EMPTY_FLAG, run_length)
    indices = (neurons if run_length == group_size else ranks) % run_length
    padded[(starts_run.cumsum() - 1) * run_length + indices] = entries
    return _pad_entries(padded)
