"""Locate bit fields in a block of bytes, and read and write them with NumPy.

A field has several values, such as the 256 codes of a block. `BitPositions` gives the position of
every bit of every value, so one reader handles any layout, however irregular.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

BitPositions = np.ndarray  # [value, bit], lowest bit first; position 0 is the lowest bit of byte 0


def make_strided(byte: int, width: int, *axes: tuple[int, int], bit: int = 0) -> BitPositions:
    """Locate values of `width` bits. Each of `axes`, outermost first, is (count, stride
    in bits).
    """
    starts = np.array([8 * byte + bit])
    for count, stride in axes:
        starts = np.add.outer(starts, stride * np.arange(count)).ravel()
    return starts[:, None] + np.arange(width)


def make_packed(byte: int, width: int, count: int = 1) -> BitPositions:
    """Locate `count` contiguous values of `width` bits, from offset `byte`."""
    return make_strided(byte, width, (count, width))


def make_planes(byte: int, width: int, count: int, run: int) -> BitPositions:
    """Locate values in bit planes: each `run` bytes hold `run` values per plane, lowest first."""
    per_byte = 8 // width
    axes = (count // (run * per_byte), 8 * run), (per_byte, width), (run, 8)
    return make_strided(byte, width, *axes)


def join_fields(*fields: BitPositions) -> BitPositions:
    """Concatenate each value's bits from `fields`, lowest bits first."""
    return np.hstack(fields)


class BitRun(NamedTuple):
    """A range of consecutive bits of every value, which lies within one byte."""

    byte_indices: np.ndarray  # [value]
    shifts: np.ndarray  # [value]: of the lowest bit, in that byte
    width: int
    value_shift: int  # of the lowest bit, in the value


def split_runs(bits: BitPositions) -> list[BitRun]:
    is_boundary = (np.diff(bits) != 1) | (bits[:, 1:] % 8 == 0)
    starts = [0, *(np.flatnonzero(is_boundary.any(0)) + 1).tolist()]
    return [
        BitRun(bits[:, start] // 8, (bits[:, start] % 8).astype(np.uint8), end - start, start)
        for start, end in zip(starts, [*starts[1:], bits.shape[1]], strict=True)
    ]


def read_field(data: np.ndarray, bits: BitPositions) -> np.ndarray:
    """Return the field at `bits` as [value, block], from `data` as [byte, block]."""
    dtype = np.min_scalar_type((1 << bits.shape[1]) - 1).type
    values = np.zeros((len(bits), data.shape[1]), dtype)
    for run in split_runs(bits):
        run_bits = data[run.byte_indices].astype(dtype, copy=False)
        if run.width < 8:
            run_bits >>= run.shifts[:, None]
            run_bits &= (1 << run.width) - 1
        values |= run_bits * dtype(1 << run.value_shift) if run.value_shift else run_bits
    return values


def write_field(data: np.ndarray, bits: BitPositions, values: np.ndarray) -> None:
    """OR `values` [value, block] into `data` [byte, block], in which `bits` must be zero."""
    for run in split_runs(bits):
        for shift in set(run.shifts.tolist()):
            indices = np.flatnonzero(run.shifts == shift)
            run_bits = values[indices] >> run.value_shift if run.value_shift else values[indices]
            run_bits &= (1 << run.width) - 1
            run_bits = run_bits.astype(np.uint8, copy=False)
            data[run.byte_indices[indices]] |= run_bits * np.uint8(1 << shift)


def get_used_bits(fields: Sequence[BitPositions]) -> np.ndarray:
    """Return the sorted union of the positions in `fields`."""
    return np.unique(np.concatenate([bits.ravel() for bits in fields]))
