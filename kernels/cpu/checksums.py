"""Multithreaded CRC-32C.

A CRC is a polynomial remainder, so that of a chunk is the XOR of its segments' CRCs, each
multiplied by x to the power of the bit count that follows it. Threads can therefore split a chunk,
and each can interleave several streams to keep the instruction's pipeline full.
"""

from collections.abc import Callable

import numpy as np

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.crc_tables import POLYNOMIAL
from flashstream.kernels.cpu.codegen.targets import Target
from flashstream.kernels.cpu.codegen.vector import I32, I64, Value, Variable
from flashstream.kernels.cpu.runtime.abi import CACHE_LINE_BYTES, CHECKSUM_TASK_BYTES
from flashstream.kernels.cpu.runtime.scratch import PREFETCH_BYTES

ONE = 1 << 31  # the highest bit is the lowest power
STREAM_COUNT = 4


def _multiply_polynomials(left: int, right: int) -> int:
    result = 0
    for power in range(32):
        result ^= right & -(left >> (31 - power) & 1)
        right = right >> 1 ^ POLYNOMIAL & -(right & 1)
    return result


def _compute_squares() -> np.ndarray:
    """Return x to the power of the bit count of 1, 2, 4, ... bytes."""
    powers = [ONE >> 8]
    while len(powers) < 48:
        powers.append(_multiply_polynomials(powers[-1], powers[-1]))
    return np.array(powers)


_SQUARES, _multiply = _compute_squares(), v.kernel_helper(_multiply_polynomials)


@v.kernel_helper
def _compute_shift(nbytes: int) -> int:
    """Return the polynomial that multiplies the CRC of a segment that `nbytes` follow."""
    result, bit = ONE, 0
    while nbytes >> bit:
        if nbytes >> bit & 1:
            result = _multiply(result, _SQUARES[bit])
        bit += 1
    return result


@v.vectorised
def _xor_atomically(address: Value, bits: Value) -> None:
    pointer = v.to_pointer(address, I32)
    v.get_builder().atomic_rmw("xor", pointer, bits.cast("trunc", I32).ir, "monotonic")


def make_checksum_kernel(target: Target) -> Callable[..., None]:
    @v.vectorised
    def compute_stream_crcs(address: Value, length: Value, initial: Value, out: Value) -> None:
        crcs = [Variable(initial), *(Variable(initial.coerce(0)) for _ in range(STREAM_COUNT - 1))]
        for offset in v.loop(length, CACHE_LINE_BYTES):
            for stream, crc in enumerate(crcs):
                line = address + length * stream + offset
                v.prefetch(line + PREFETCH_BYTES // STREAM_COUNT)
                for word in range(0, CACHE_LINE_BYTES, 8):
                    crc.set(target.crc32c(crc.get(), v.load(I64, line + word)))
        for stream, crc in enumerate(crcs):
            v.store(out + 8 * stream, crc.get())

    def checksum(task: int, scratch: int, chunks: int, chunk_bytes: int, out: int) -> None:
        """XOR each chunk's CRC, without the final inversion, into its uint32 in `out`."""
        tasks_per_chunk = (chunk_bytes + CHECKSUM_TASK_BYTES - 1) // CHECKSUM_TASK_BYTES
        chunk, start = task // tasks_per_chunk, task % tasks_per_chunk * CHECKSUM_TASK_BYTES
        end = min(start + CHECKSUM_TASK_BYTES, chunk_bytes)
        length, initial = (end - start) // STREAM_COUNT, 0 if start else 0xFFFFFFFF
        compute_stream_crcs(chunks + chunk * chunk_bytes + start, length, initial, scratch)
        crc, shift = v.as_int_pointer(scratch)[0], _compute_shift(length)
        for stream in range(1, STREAM_COUNT):
            crc = _multiply(crc, shift) ^ v.as_int_pointer(scratch)[stream]
        _xor_atomically(out + 4 * chunk, _multiply(crc, _compute_shift(chunk_bytes - end)))

    return checksum
