"""Generate blocks of random weights in any encoding, without a quantiser."""

import numpy as np

from flashstream.store import bitfields, dequantize
from flashstream.store.descriptors import BlockFormat, Factor, FloatFormat


def _set_field(data: np.ndarray, bits: bitfields.BitPositions, values: np.ndarray) -> None:
    keep_mask = np.ones(8 * len(data), bool)
    keep_mask[bits] = False
    data &= np.packbits(keep_mask, bitorder="little")[:, None]
    bitfields.write_field(data, bits, values)


def _set_floats(data: np.ndarray, factor: Factor, values: np.ndarray | float) -> None:
    """Write `values`, rounded to the format of `factor`, into `data` [byte, block]."""
    values = np.broadcast_to(values, (len(factor.floats), data.shape[1]))
    if factor.float_format in (FloatFormat.SINGLE, FloatFormat.HALF):
        itemsize = factor.floats.shape[1] // 8
        codes: np.ndarray = values.astype(f"f{itemsize}").view(f"u{itemsize}")
    else:
        table = dequantize.get_float8_table(factor.float_format)
        sizes, first_codes = np.unique(table, return_index=True)
        codes = first_codes[np.searchsorted((sizes[:-1] + sizes[1:]) / 2, np.abs(values))]
    _set_field(data, factor.floats, codes)


def make_random_blocks(
    block_format: BlockFormat,
    row_count: int,
    input_count: int,
    random: np.random.Generator,
    rms: float,
) -> np.ndarray:
    """Return plain blocks as [row, byte], whose weights have mean 0 and an RMS near `rms`.

    All bits except the floats are random. A row's last block may extend past `input_count`.
    """
    block_count = row_count * -(-input_count // block_format.weight_count)
    data = random.integers(0, 256, (block_format.nbytes, block_count), np.uint8)
    levels = dequantize.decode_levels(dequantize.unpack_codes(data, block_format), block_format)
    scale, bias = block_format.scaling.scale, block_format.scaling.bias
    if scale.multiplier is not None:
        multipliers = random.uniform(0.5, 1.5, (block_count, 1)).astype(np.float32)
        _set_field(data, scale.multiplier, multipliers.view(np.uint16).T)
    free_bias = bias if bias and not np.array_equal(bias.floats, scale.floats) else None

    def set_factors(scales: np.ndarray | float, biases: np.ndarray | float) -> np.ndarray:
        _set_floats(data, scale, scales)
        if free_bias:
            _set_floats(data, free_bias, biases)
        return dequantize.apply_scaling(levels, data, block_format.scaling)

    # The bias, for a scale of 1, that centres the weights.
    centring = -set_factors(1, 0).mean() / set_factors(0, 1).mean() if free_bias else 0.0
    unit_rms = np.sqrt(np.square(set_factors(1, centring)).mean())
    shape = len(scale.floats), block_count
    scales = random.choice([-1, 1], shape) * random.uniform(0.5, 1.4, shape) * rms / unit_rms
    set_factors(scales, scales * centring * random.uniform(0.9, 1.1, shape))
    return np.ascontiguousarray(data.T).reshape(row_count, -1)
