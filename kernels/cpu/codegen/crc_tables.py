"""CRC-32C by table lookup, for CPUs without an instruction for it."""

from functools import reduce
from operator import xor

import numpy as np

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.vector import I32, I64, Value

POLYNOMIAL = 0x82F63B78  # the highest bit is the lowest power


def _build_tables() -> np.ndarray:
    """Return the CRC of a word with one non-zero byte, as uint32 [byte index, byte value]."""
    crcs, tables = np.arange(256, dtype="<u4"), np.empty((8, 256), "<u4")
    for table in tables[::-1]:
        for _ in range(8):
            crcs = crcs >> 1 ^ (crcs & 1) * POLYNOMIAL
        table[:] = crcs
    return tables


def update_crc(crc: Value, word: Value) -> Value:
    """Update `crc` with the eight bytes of `word`, by one independent lookup for each byte."""
    tables, bits = v.define_constant_bytes("crc_tables", _build_tables().tobytes()), crc ^ word
    indexes = ((bits >> 8 * byte & 0xFF) + 256 * byte for byte in range(8))
    return reduce(xor, (v.load(I32, tables + index * 4) for index in indexes)).cast("zext", I64)
