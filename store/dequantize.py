"""Dequantise blocks in NumPy.

Arrays are [byte or value, block], so that every operation runs over contiguous memory.
"""

from functools import cache

import numpy as np

from flashstream.store import bitfields
from flashstream.store.descriptors import BlockFormat, CodeGrid, Factor, FloatFormat, Scaling


@cache
def get_grid_rows(grid: CodeGrid) -> np.ndarray:
    """Return the levels of each code of `grid`, as int8 [code, level]."""
    from gguf import quants  # imported lazily, since CPU inference never needs it

    quant_type = getattr(quants, grid.name)
    quant_type.init_grid()
    rows = quant_type.grid[0, 0]
    if grid.name == "IQ1_M":  # in units of 1/8; a code's top bit is the sign of the row's delta
        rows = 8 * np.vstack([rows + quant_type.delta, rows - quant_type.delta])
    return rows.astype(np.int8)


@cache
def get_grid_indices(grid: CodeGrid) -> np.ndarray:
    """Return `get_grid_rows` as uint8 indices into `grid.levels`."""
    return np.searchsorted(grid.levels, get_grid_rows(grid)).astype(np.uint8)


@cache
def get_float8_table(float_format: FloatFormat) -> np.ndarray:
    """Return the float32 value of each of the 256 codes of `float_format`."""
    codes = np.arange(256)
    if float_format is FloatFormat.E8M0:
        return np.where(codes < 255, np.ldexp(1.0, codes - 127), np.inf).astype(np.float32)
    exponent, mantissa = codes >> 3 & 15, codes & 7
    values = np.where(exponent, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 10)
    if float_format is FloatFormat.E4M3:
        return np.where(codes & 0x80, -values, values).astype(np.float32)
    return np.where(codes == 0x7F, 0, values).astype(np.float32)


def decode_floats(data: np.ndarray, factor: Factor) -> np.ndarray:
    floats = bitfields.read_field(data, factor.floats)
    if factor.float_format in (FloatFormat.SINGLE, FloatFormat.HALF):
        return floats.view(f"f{floats.itemsize}").astype(np.float32)
    return get_float8_table(factor.float_format)[floats]


def _decode_factor(data: np.ndarray, factor: Factor) -> np.ndarray:
    values = decode_floats(data, factor) * np.float32(factor.coefficient)
    if factor.multiplier is not None:
        values *= bitfields.read_field(data, factor.multiplier).T.copy().view(np.float32).T
    if factor.steps is not None:
        steps = bitfields.read_field(data, factor.steps)
        steps = steps.view(np.int8) if factor.signed else steps
        values = values * (steps.astype(np.float32) + np.float32(factor.offset))
    if factor.signs is not None:
        values = np.where(bitfields.read_field(data, factor.signs), -values, values)
    return values


def apply_scaling(levels: np.ndarray, data: np.ndarray, scaling: Scaling) -> np.ndarray:
    """Return `levels * scale + bias`, with the scales and biases decoded from `data`."""
    scales = _decode_factor(data, scaling.scale)
    values = levels.reshape(len(scales), -1, levels.shape[1]) * scales[:, None]
    if scaling.bias:
        values += _decode_factor(data, scaling.bias)[:, None]
    return values.reshape(levels.shape)


def _decode_signs(data: np.ndarray, signs: bitfields.BitPositions) -> np.ndarray:
    """Return [weight, block], with 1 where the level is negative."""
    bits = bitfields.read_field(data, signs)
    if signs.shape[1] == 7:
        bits |= np.bitwise_count(bits) * np.uint8(0x80)
    sign_bits = bits[:, None] >> np.arange(8, dtype=np.uint8)[:, None]
    sign_bits &= 1
    return sign_bits.reshape(-1, data.shape[1])


def unpack_codes(data: np.ndarray, blocks: BlockFormat) -> np.ndarray:
    """Return one code per weight, with grid codes expanded as in a column matrix."""
    codes = bitfields.read_field(data, blocks.codes)
    if not (grid := blocks.grid):
        return codes
    indices = get_grid_indices(grid).view(f"u{grid.width}").ravel().take(codes).view(np.uint8)
    indices = indices.reshape(*codes.shape, -1).swapaxes(1, 2).reshape(blocks.weight_count, -1)
    if grid.signs is None:
        return indices
    # The levels are symmetric, so negating index i gives len(levels) - 1 - i.
    negative = _decode_signs(data, grid.signs)
    return (indices ^ negative * np.uint8(255)) + negative * np.uint8(len(grid.levels))


def decode_levels(
    codes: np.ndarray, blocks: BlockFormat, matrix_levels: tuple[int, ...] = ()
) -> np.ndarray:
    """Map `codes` to int8 or float32 levels. `matrix_levels` override those of `blocks`."""
    if blocks.has_float_levels:
        return get_float8_table(FloatFormat.E4M3)[codes]
    if table := matrix_levels or blocks.column_levels:
        return np.array(table, np.int8)[codes]
    if blocks.signed:
        unused_bits = 8 - blocks.column_bits
        return (codes << unused_bits).view(np.int8) >> unused_bits
    return codes.view(np.int8) + np.int8(blocks.offset)
