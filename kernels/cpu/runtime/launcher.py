"""The base of the classes that turn operators into kernel launches.

A launch's arguments are plain integers, in the order of the kernel's parameters. They are grouped
in tuples, and not in types of their own, because a token makes thousands of launches.
"""

from array import array
from collections.abc import Callable
from typing import Any

from flashstream.kernels.cpu.runtime.abi import float_to_bits
from flashstream.kernels.cpu.runtime.thread_pool import ThreadPool
from flashstream.kernels.optional_ops import Handle
from flashstream.store.buffers import Tensor


def locate(tensor: Tensor | None) -> tuple[int, int]:
    """Return the address and the stride of `tensor`, or zeros if there is none."""
    return (tensor.address, tensor.stride) if tensor else (0, 0)


def get_address(vector: Handle) -> int:
    return vector.get_chunk_address() if vector else 0


def _pack_fields(params: Any) -> list[int]:
    """Convert each field of a named tuple to an int64, as `attention/records.py` loads it."""
    packers: dict[Any, Callable[[Any], int]] = {float: float_to_bits, Handle: get_address}
    fields = zip(type(params).__annotations__.values(), params, strict=True)
    return [packers.get(field_type, int)(value) for field_type, value in fields]


class Launcher:
    def __init__(self, pool: ThreadPool, min_task_count: int) -> None:
        """Even a small launch is split into `min_task_count` tasks, to occupy every thread."""
        self._pool, self._launch, self._min_task_count = pool, pool.launch, min_task_count
        self._records: dict[Any, array[int]] = {}

    def _intern(self, params: Any, pack: Callable[[Any], list[int]] = _pack_fields) -> int:
        """Return the address of `params` as int64 fields. It stays valid for captured graphs."""
        if (record := self._records.get(params)) is None:
            record = self._records[params] = array("q", pack(params))
        return record.buffer_info()[0]
