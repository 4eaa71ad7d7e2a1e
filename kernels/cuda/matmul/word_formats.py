"""A block format as arithmetic on whole elements, for the unpacker that yields four int8 at once.

A quad is four consecutive weights. A unit is the 8 or 16 quads that one thread unpacks: whole
sub-blocks of one block, chosen to share the most elements. A quad has five coordinates: four within
its unit, then the unit's index. A position depends only on some coordinates, so with one tensor
axis for each, an element that several quads share is loaded once.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import combinations, pairwise

import numpy as np

from flashstream.store.bitfields import BitPositions
from flashstream.store.descriptors import WORD, BlockFormat, Factor
from flashstream.store.encodings import get_block_format

QUAD = 4
UNIT_AXIS = 4
MAX_UNIT_BITS = 4  # of a quad's index


@dataclass(frozen=True)
class Digit:
    """`coordinates[axis] >> shift & mask`"""

    axis: int
    shift: int
    mask: int


@dataclass(frozen=True)
class Term:
    coefficient: int
    digits: tuple[Digit, ...]


@dataclass(frozen=True)
class Polynomial:
    """An integer function of a quad's coordinates: `constant` plus products of digits."""

    constant: int
    terms: tuple[Term, ...]


@dataclass(frozen=True)
class ElementLoad:
    """One element, which holds `width` bits of a value, or of each code of a quad."""

    offset: Polynomial  # in bytes, in a plain block
    shift: Polynomial
    element_bytes: int
    width: int
    lowest_bit: int  # in the value
    code_step: int  # the bits between the codes of a quad; 0 for a single value
    alignment: int  # of `offset`
    is_vector: bool  # whether the last axis of a unit has 16 aligned, consecutive bytes


@dataclass(frozen=True)
class WordField:
    width: int
    loads: tuple[ElementLoad, ...]


@dataclass(frozen=True)
class WordFactor:
    """The fields of a `Factor`."""

    floats: WordField
    steps: WordField | None
    signs: WordField | None
    multiplier: WordField | None


# Compared by identity, as `UnpackFormat` is.
@dataclass(frozen=True, eq=False)
class WordFormat:
    unit_shape: tuple[
        int, ...
    ]  # a sub-block spans the last two axes, or three if it has 32 weights
    unit_weights: int
    units_per_block: int
    first_input: Polynomial  # of a quad, in its block
    codes: WordField
    grid_word: Polynomial | None  # which word of its grid row a quad is
    signs: WordField | None
    sign_shift: Polynomial | None
    scale: WordFactor
    bias: WordFactor | None


def _derive_polynomial(values: np.ndarray, axes: list[list[int]]) -> Polynomial:
    """Fit `values` [quad]. `axes` lists the bits of a quad's index in each coordinate."""
    digits = {bit: Digit(n, i, 1) for n, bits in enumerate(axes) for i, bit in enumerate(bits)}
    indices, residuals, terms = np.arange(len(values)), values - values[0], list[Term]()
    for index in range(1, len(values)):
        if not (coefficient := int(residuals[index])):
            continue
        residuals[indices & index == index] -= coefficient
        term = Term(coefficient, tuple(d for bit, d in digits.items() if index >> bit & 1))
        for previous in terms if len(term.digits) == 1 else ():
            (low, *others), (high,) = previous.digits, term.digits
            is_next = (low.axis, low.shift + low.mask.bit_length()) == (high.axis, high.shift)
            if is_next and not others and previous.coefficient * (low.mask + 1) == coefficient:
                terms.remove(previous)
                term = Term(previous.coefficient, (Digit(low.axis, low.shift, 2 * low.mask + 1),))
                break
        terms.append(term)
    # With the unit's terms first, the others become the immediate offsets of load instructions.
    terms.sort(key=lambda term: -term.digits[-1].axis)
    return Polynomial(int(values[0]), tuple(terms))


def _locate_elements(blocks: BlockFormat, bits: BitPositions) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset and the size of the element that holds each of `bits`."""
    sizes = blocks.scaling.element_sizes
    offsets = np.repeat(blocks.scaling.element_offsets, sizes)
    return offsets[bits // 8], np.repeat(sizes, sizes)[bits // 8]


def _describe_field(blocks: BlockFormat, bits: BitPositions, axes: list[list[int]]) -> WordField:
    quad_count = blocks.weight_count // QUAD
    quads = bits.repeat(max(quad_count // len(bits), 1), 0).reshape(quad_count, -1, bits.shape[1])
    offsets, sizes = _locate_elements(blocks, quads)
    assert (offsets == offsets[:, :1]).all(), "a quad's codes must share their elements"
    is_boundary = ((np.diff(quads) != 1) | (np.diff(offsets) != 0)).any((0, 1))
    loads = []
    for start, end in pairwise([0, *(np.flatnonzero(is_boundary) + 1).tolist(), bits.shape[1]]):
        offset, positions = offsets[:, 0, start], quads[:, :, start]
        (size,), (step,) = np.unique(sizes[..., start]), set(np.diff(positions).flat) or {0}
        assert step in (0, 8) or step == end - start == 1, f"codes are {step} bits apart"
        assert not np.any((offset - offset[0]) % size), "elements must have one misalignment"
        vectors = offset.reshape(-1, QUAD) - WORD * np.arange(QUAD)
        is_vector = len(axes[3]) == 2 and not (vectors % 16).any() and not np.diff(vectors).any()
        polynomials = (_derive_polynomial(v, axes) for v in (offset, positions[:, 0] - 8 * offset))
        numbers = int(size), end - start, start, int(step), math.gcd(WORD, *offset.tolist())
        loads.append(ElementLoad(next(polynomials), next(polynomials), *numbers, bool(is_vector)))
    return WordField(bits.shape[1], tuple(loads))


def _select_axes(blocks: BlockFormat) -> list[list[int]]:
    """Return the bits of a quad's index in each coordinate."""
    quads = np.arange(blocks.weight_count // QUAD)
    offsets = _locate_elements(blocks, blocks.codes)[0]
    offsets = offsets[quads * len(offsets) // len(quads)]

    def count_elements(bits: tuple[int, ...]) -> int:
        return len(np.unique(offsets[quads & ~sum(1 << bit for bit in bits) == 0]))

    all_bits = range((len(quads) - 1).bit_length())
    sub_block_bits = {*range((blocks.sub_block_size // QUAD - 1).bit_length())}
    candidates = combinations(all_bits, min(MAX_UNIT_BITS, len(all_bits)))
    unit = min((bits for bits in candidates if sub_block_bits <= {*bits}), key=count_elements)
    low_axes = [[], [0, 1]] if count_elements((0,)) > count_elements(()) else [[1], [0]]
    return [[*unit[3:]], [unit[2]], *low_axes, [bit for bit in all_bits if bit not in unit]]


@cache
def get_word_format(encoding: str) -> WordFormat:
    blocks = get_block_format(encoding)
    axes, grid, quads = _select_axes(blocks), blocks.grid, np.arange(blocks.weight_count // QUAD)

    def describe(bits: BitPositions | None) -> WordField | None:
        return None if bits is None else _describe_field(blocks, bits, axes)

    def describe_factor(factor: Factor) -> WordFactor:
        multiplier = None if factor.multiplier is None else factor.multiplier.reshape(1, -1)
        optional = map(describe, (factor.steps, factor.signs, multiplier))
        return WordFactor(_describe_field(blocks, factor.floats, axes), *optional)

    unit_shape = tuple(1 << len(bits) for bits in axes[:UNIT_AXIS])
    return WordFormat(
        unit_shape=unit_shape,
        unit_weights=QUAD * math.prod(unit_shape),
        units_per_block=1 << len(axes[UNIT_AXIS]),
        first_input=_derive_polynomial(QUAD * quads, axes),
        codes=_describe_field(blocks, blocks.codes, axes),
        grid_word=_derive_polynomial(quads % (grid.width // QUAD), axes) if grid else None,
        signs=describe(grid.signs) if grid else None,
        sign_shift=_derive_polynomial(quads % 2 * QUAD, axes) if grid else None,
        scale=describe_factor(blocks.scaling.scale),
        bias=describe_factor(blocks.scaling.bias) if blocks.scaling.bias else None,
    )
