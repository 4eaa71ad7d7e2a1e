"""Atomics and locks on the int64 at `index` of the array at `address`, and the clock."""

from numba import types

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import I64, Value


def _emit_load(address: Value, index: Value) -> Value:
    counter = v.to_pointer(address + index * 8, I64)
    return Value(v.get_builder().load_atomic(counter, "acquire", 8, typ=I64))


def _emit_store(address: Value, index: Value, value: Value) -> None:
    """Unlike an addition, this does not wait for a cache line that other threads are polling."""
    v.get_builder().store_atomic(value.ir, v.to_pointer(address + index * 8, I64), "release", 8)


def _emit_claim(address: Value, index: Value, expected: Value) -> Value:
    """Increment counter `index` if it equals `expected`, and return whether it did."""
    counter = v.to_pointer(address + index * 8, I64)
    result = v.get_builder().cmpxchg(counter, expected.ir, (expected + 1).ir, "acq_rel", "acquire")
    return Value(v.get_builder().extract_value(result, 1))


def _emit_add(address: Value, index: Value, amount: Value) -> Value:
    """Add `amount` to counter `index`, and return the new value."""
    counter = v.to_pointer(address + index * 8, I64)
    return Value(v.get_builder().atomic_rmw("add", counter, amount.ir, "acq_rel")) + amount


atomic_load = v.vectorised(_emit_load, types.int64)
atomic_store = v.vectorised(_emit_store)
atomic_add = v.vectorised(_emit_add, types.int64)
try_claim = v.vectorised(_emit_claim, types.boolean)
read_ticks = v.vectorised(lambda _: v.call("llvm.readcyclecounter", I64), types.int64)


@v.vectorised
def fence(_: Value) -> None:
    """Order this thread's earlier memory accesses before its later ones, except store to load."""
    v.get_builder().fence("acq_rel")


@v.kernel_helper
def try_lock(address: int, index: int) -> bool:
    return not atomic_load(address, index) and try_claim(address, index, 0)


@v.kernel_helper
def acquire_lock(address: int, index: int) -> None:
    while not try_lock(address, index):
        pass


@v.kernel_helper
def release_lock(address: int, index: int) -> None:
    atomic_store(address, index, 0)
