"""Record arrays, lists and sorted arrays, as the mixture's kernels access them by address."""

from typing import Any

import numpy as np

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.runtime.record_access import create_record_getter
from flashstream.kernels.expert_split import ExpertTransfer, SplitState
from flashstream.kernels.expert_table import EXPERT_RECORD

get_expert = create_record_getter(EXPERT_RECORD)
get_transfer = create_record_getter(np.dtype(ExpertTransfer))
get_split_state = create_record_getter(np.dtype(SplitState))


@v.kernel_helper
def append_item(list_address: int, item: int) -> None:
    """Append `item` to an int64 list that has its length first."""
    items = v.as_int_pointer(list_address)
    items[0] += 1
    items[items[0]] = item


@v.kernel_helper
def insert_sorted(items: Any, keys: Any, count: int, capacity: int, item: int, key: float) -> int:
    """Insert `item` among `count` items in descending order of `keys`, and return the new count.

    Ties keep their insertion order. Beyond `capacity`, the item with the lowest key is dropped.
    """
    index = count
    while index and key > keys[index - 1]:
        if index < capacity:
            items[index], keys[index] = items[index - 1], keys[index - 1]
        index -= 1
    if index < capacity:
        items[index], keys[index] = item, key
    return min(count + 1, capacity)
