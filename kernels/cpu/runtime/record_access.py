"""Access to NumPy records by address, from compiled code."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import from_dtype

from flashstream.kernels.cpu.codegen import vector as v


def create_record_cast(record_type: np.dtype) -> Any:
    """Return an intrinsic from an address to the record there, by reference."""
    return v.make_address_cast(from_dtype(record_type))


def create_record_getter(record_type: np.dtype) -> Callable[[int, int], Any]:
    """Return a helper from an array's address and an index to that record, by reference."""
    cast, itemsize = create_record_cast(record_type), record_type.itemsize
    return v.kernel_helper(lambda address, index: cast(address + index * itemsize))
