"""A field's bit positions as arithmetic on a value's index, so kernels need no position table.

Nearly every field is strided: each binary digit of the index moves the value by a fixed distance.
Any residual becomes further terms, so every field has this form.
"""

from dataclasses import astuple, dataclass, replace

import numpy as np

from flashstream.store.bitfields import BitPositions, BitRun, split_runs


@dataclass(frozen=True)
class BitPosition:
    """The position of a bit in a block, or the distance between two positions."""

    element: int  # the byte offset of its element
    byte: int  # in the element
    shift: int  # in the byte


@dataclass(frozen=True)
class StrideTerm:
    """Adds `index // unit % count` times `stride`, if the index has all of `required_bits`."""

    unit: int
    count: int
    required_bits: int
    stride: BitPosition


@dataclass(frozen=True)
class FieldLoad:
    """One load, which yields `width` bits of each value."""

    first: BitPosition  # of value 0
    terms: tuple[StrideTerm, ...]
    element_bytes: int
    width: int
    lowest_bit: int  # in the value


@dataclass(frozen=True)
class StridedField:
    count: int  # values per block: a power of two
    width: int
    loads: tuple[FieldLoad, ...]


def _derive_terms(positions: np.ndarray) -> tuple[StrideTerm, ...]:
    """Return the terms that lead from `positions[0]` to every row of `positions` [value, 3]."""
    indices, residuals = np.arange(len(positions)), positions - positions[0]
    terms = dict[tuple[int, int], StrideTerm]()  # by `required_bits`, and the `unit` that follows
    for index in range(1, len(positions)):
        if not (stride := residuals[index].copy()).any():
            continue
        residuals[indices & index == index] -= stride
        unit = 1 << index.bit_length() - 1
        term = StrideTerm(unit, 2, index - unit, BitPosition(*stride.tolist()))
        previous = terms.get((term.required_bits, unit))
        if previous and np.array_equal(
            np.multiply(astuple(previous.stride), previous.count), stride
        ):
            term = replace(terms.pop((term.required_bits, unit)), count=2 * previous.count)
        terms[term.required_bits, 2 * unit] = term
    return tuple(terms.values())


def _describe_load(run: BitRun, element_sizes: tuple[int, ...]) -> FieldLoad:
    sizes = np.repeat(element_sizes, element_sizes)[run.byte_indices]
    starts = np.repeat(np.cumsum(element_sizes) - element_sizes, element_sizes)[run.byte_indices]
    (size,) = set(sizes.tolist())
    positions = np.stack([starts, run.byte_indices - starts, run.shifts], 1)
    first = BitPosition(*positions[0].tolist())
    return FieldLoad(first, _derive_terms(positions), size, run.width, run.value_shift)


def describe_field(bits: BitPositions, elements: tuple[int, ...], aligned: bool) -> StridedField:
    """Describe `bits` in a block of `elements`. If `aligned` to 2 bytes, a float16 is one
    load.
    """
    count, width = bits.shape
    assert count.bit_count() == 1
    loads = [_describe_load(run, elements) for run in split_runs(bits)]
    is_float16 = width == 16 and (bits % 16 == np.arange(16)).all() and (np.diff(bits) == 1).all()
    if aligned and is_float16 and loads[0].element_bytes == 2:
        loads = [replace(loads[0], width=width)]
    return StridedField(count, width, tuple(loads))
