"""Records that Python shares with compiled code, and the binding of compiled functions."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np


def create_record_type(*integer_fields: str, **other_fields: str) -> np.dtype:
    """Return a record of int64 fields, followed by others of the given types."""
    fields = [(name, "i8") for name in integer_fields]
    return np.dtype([*fields, *other_fields.items()], align=True)


def get_field_offset(record_type: np.dtype, name: str) -> int:
    assert record_type.fields
    return record_type.fields[name][1]


def get_word_index(record_type: np.dtype, name: str) -> int:
    """Return the index of an int64 field, as atomic operations take it."""
    return get_field_offset(record_type, name) // 8


def set_fields(record: np.void | np.ndarray, **values: float | np.ndarray) -> None:
    """Set fields of `record`. An array stands for its address, and the caller keeps it alive."""
    for name, value in values.items():
        record[name] = value.ctypes.data if isinstance(value, np.ndarray) else value


def create_function_type(argument_count: int) -> Any:
    """Return the type of a void C function of int64 arguments. Calling one releases the GIL."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * argument_count)


def bind_function(address: int, argument_count: int, *arrays: np.ndarray) -> Callable[..., None]:
    """Wrap a compiled function, with the addresses of `arrays` as its first arguments."""
    function = create_function_type(argument_count)(address)
    return partial(function, *(array.ctypes.data for array in arrays)) if arrays else function


def get_function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
