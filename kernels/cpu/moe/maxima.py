"""Vectorised searches for the highest values of a float32 row, which is padded to whole vectors.

They compare int32 keys that have the order of the floats. So they also work on NaN, which is above
infinity or, if its sign bit is set, below minus infinity.
"""

from typing import Any

from llvmlite import ir
from numba import float32, int64

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import I32, Value, Variable
from flashstream.store.layouts import LANES

_KEYS = ir.VectorType(I32, LANES)
_MIN_KEY, _MAX_KEY = -(2**31), 2**31 - 1


def _flip_negatives(bits: Value) -> Value:
    """Convert the bits of floats to keys, or keys back to the bits."""
    return v.select(bits < 0, bits ^ _MAX_KEY, bits)


def _load_keys(x: Value, index: Value, length: Value) -> Value:
    return v.mask_lanes(_flip_negatives(v.load(_KEYS, x + index * 4)), length - index, _MIN_KEY)


def _emit_max(x: Value, length: Value) -> Value:
    maxima = Variable(v.constant(_KEYS, _MIN_KEY))
    for index in v.loop(length, LANES):
        maxima.set(v.maximum(maxima.get(), _load_keys(x, index, length)))
    return _flip_negatives(v.reduce_lanes([maxima.get()], v.maximum)[0]).view(v.F32)


def _emit_argmax(keys: Value, length: Value) -> Value:
    """Return the first index of the highest of `keys`, whose padding is `_MIN_KEY`."""
    maxima, starts = Variable(v.constant(_KEYS, _MIN_KEY)), Variable(v.constant(_KEYS, 0))
    for index in v.loop(length, LANES):
        values = v.load(_KEYS, keys + index * 4)
        start = values.coerce(index.cast("trunc", I32))
        starts.set(v.select(maxima.get() < values, start, starts.get()))
        maxima.set(v.maximum(maxima.get(), values))
    is_max = maxima.get().equals(v.reduce_lanes([maxima.get()], v.maximum)[0])
    indices = v.select(is_max, starts.get() + Value(_KEYS(list(range(LANES)))), _MAX_KEY)
    return v.reduce_lanes([indices], v.minimum)[0].cast("zext", v.I64)


@v.vectorised
def _store_keys(x: Value, length: Value, keys: Value) -> None:
    for index in v.loop(length, LANES):
        v.store(keys + index * 4, _load_keys(x, index, length))


find_max = v.vectorised(_emit_max, float32)
_find_argmax = v.vectorised(_emit_argmax, int64)


@v.kernel_helper
def select_top(x: int, length: int, count: int, workspace: int, indices: Any) -> None:
    """Fill `indices` with those of the `count` highest values of `x`, in descending order.

    Ties go to the lower index. `workspace` has the padded size of `x`.
    """
    _store_keys(x, length, workspace)
    for rank in range(count):
        indices[rank] = _find_argmax(workspace, length)
        v.as_int32_pointer(workspace)[indices[rank]] = _MIN_KEY
