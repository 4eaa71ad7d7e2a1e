"""The tiles of the prefill matmuls, and the order in which they take packed inputs."""

from dataclasses import dataclass
from functools import cache, partial
from itertools import chain

from flashstream.kernels.cuda.matmul.formats import MatrixFormat
from flashstream.kernels.cuda.matmul.tiles import round_up_to_power_of_two
from flashstream.kernels.cuda.matmul.word_formats import UNIT_AXIS
from flashstream.kernels.cuda.runtime.driver import DeviceProperties
from flashstream.store.descriptors import Packing
from flashstream.store.layouts import STRIPE, round_up

CACHE_LINE = 128  # bytes
ENTRY_SIZE = 4  # int64 for each tile of an expert's uses
HOPPER_CAPABILITY = 90
MIN_MMA_CAPABILITY = 80  # below it, Triton compiles `tl.dot` to float32 multiply-adds


@dataclass(frozen=True)
class InputFormat:
    """A packed row: `padded_length` values, and then the float32 that they are multiples of."""

    length: int
    padded_length: int
    value_bytes: int  # 2 for float16
    # If set, the row is transposed by these axes, after each low bit of its index becomes an axis.
    bit_order: tuple[int, ...] | None = None
    is_split: bool = False  # into two rows of bfloat16: the rounded values, then their residuals

    @property
    def scale_offset(self) -> int:
        return self.padded_length * self.value_bytes


@dataclass(frozen=True)
class GemmTile:
    row_count: int
    token_count: int
    input_count: int
    warp_count: int
    stage_count: int
    prefetch_distance: int  # in tiles of weights
    max_registers: int  # per thread, so that several programs fit a multiprocessor; 0 for any
    precision: str  # of `tl.dot`, if its operands are float32
    inputs: InputFormat

    @property
    def rows_per_thread(self) -> int:
        return self.row_count // (8 * self.warp_count)


def _get_bit_order(matrix: MatrixFormat, input_count: int) -> tuple[int, ...]:
    """Return the `InputFormat.bit_order` that matches `gemm_weights.unpack_tile`."""
    words = matrix.words
    assert words
    # The distance between inputs for each bit of each coordinate, from the lowest bit.
    axes: list[list[int]] = [[] for _ in range(UNIT_AXIS + 1)]
    for term in words.first_input.terms:
        (digit,) = term.digits
        axes[digit.axis] += [term.coefficient << n for n in range(digit.mask.bit_length())]
    *quad_axes, units = axes
    block_weights = matrix.format.block_weights
    units += [block_weights << n for n in range((input_count // block_weights).bit_length() - 1)]
    unit_bits = (input_count // words.unit_weights).bit_length() - 1
    quads = [*chain(*reversed(quad_axes))]
    threads = [*units[:unit_bits], *quads[unit_bits:2]]
    distances = [1, *threads, 2, *quads[:unit_bits], *quads[2:], *units[unit_bits:]]
    return 0, *(len(distances) + 1 - distance.bit_length() for distance in reversed(distances))


def _needs_float32(properties: DeviceProperties, matrix: MatrixFormat) -> bool:
    return matrix.format.bits == 32 or properties.capability < MIN_MMA_CAPABILITY


def build_tile(
    properties: DeviceProperties,
    matrix: MatrixFormat,
    row_count: int,
    token_count: int,
    input_count: int,
    warp_count: int,
    stage_count: int,
    prefetch_distance: int = 0,
    max_registers: int = 0,
) -> GemmTile:
    """For integer levels, `row_count` must be 16 or 32 for each warp."""
    is_float32, bit_order, period = _needs_float32(properties, matrix), None, input_count
    if matrix.words and not is_float32:
        input_count = min(input_count, 4 * matrix.words.unit_weights)
        bit_order = _get_bit_order(matrix, input_count)
        period = max(input_count, matrix.format.block_weights)
    padded_length = round_up(matrix.length, period)
    is_split = matrix.format.packing == Packing.BFLOAT and not is_float32
    value_bytes = 4 if is_float32 or is_split else 2
    inputs = InputFormat(matrix.length, padded_length, value_bytes, bit_order, is_split)
    precision = "tf32x3" if properties.capability >= MIN_MMA_CAPABILITY else "ieee"
    sizes = row_count, token_count, input_count, warp_count, stage_count, prefetch_distance
    return GemmTile(*sizes, max_registers, precision, inputs)


@cache
def select_gemm_tile(
    properties: DeviceProperties, matrix: MatrixFormat, is_grouped: bool
) -> GemmTile:
    """`is_grouped` is for experts, each of which gets few of a batch's tokens.

    A packed row of 4-byte values fits a `Tensor` only if a tile has at most `STRIPE` inputs.
    """
    build = partial(build_tile, properties, matrix)
    is_float32 = _needs_float32(properties, matrix)
    if properties.is_interpreted:
        max_inputs = 2 * STRIPE if matrix.words and not is_float32 else STRIPE
        length = round_up_to_power_of_two(max(matrix.length, 64))
        return build(128, 32, min(length, max_inputs), 8, 1)
    if is_float32:
        return build(64, 32, 32, 4, 3)
    if not matrix.words:
        return build(128, 64, 32 if matrix.format.codes else 64, 8, 3)
    if properties.capability != HOPPER_CAPABILITY:
        # With more tokens, Triton's warps would share rows, and pass them through shared memory.
        return build(128, 32, 128, 4, 3)
    return build(64, 64, 256, 4, 3, 3) if is_grouped else build(128, 128, 128, 8, 3, 4)
