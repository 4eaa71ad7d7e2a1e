"""Convert between float32 weights, rows of plain blocks, and a matrix's stored vectors."""

from functools import reduce
from operator import or_

import numpy as np

from flashstream.store import bitfields, block_order, layouts
from flashstream.store.dequantize import apply_scaling, decode_levels, unpack_codes
from flashstream.store.descriptors import Packing
from flashstream.store.layouts import GROUP, STRIPE, Matrix, round_up

_BATCH_BYTES = 1 << 18  # transposed at a time, so that they stay in the CPU's cache
_BATCH_COLUMNS = 256


def _pad_to_shape(values: np.ndarray, row_count: int, column_count: int) -> np.ndarray:
    if values.shape == (row_count, column_count):
        return values
    return np.pad(values, ((0, row_count - len(values)), (0, column_count - values.shape[1])))


def _transpose(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values.T)


def _narrow_floats(values: np.ndarray, matrix: Matrix) -> np.ndarray:
    if matrix.descriptor.packing is Packing.BFLOAT:
        return values.view(np.uint16)[:, 1::2]  # the input was bfloat16: its low half is zero
    return values.astype(f"<f{matrix.descriptor.bits // 8}", copy=False)


def _widen_floats(vectors: np.ndarray, matrix: Matrix) -> np.ndarray:
    if matrix.descriptor.packing is Packing.BFLOAT:
        values = np.left_shift(vectors.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    else:
        values = vectors.view(f"<f{matrix.descriptor.bits // 8}").astype(np.float32)
    return values[:, : matrix.vector_length]


def pack_blocks(codes: np.ndarray, scales: np.ndarray, matrix: Matrix) -> np.ndarray:
    """Pack the `codes` and `scales` that `quantize` returns into rows of plain blocks."""
    blocks, groups = matrix.block_format, codes.reshape(-1, GROUP)
    plain = np.empty((len(groups), blocks.nbytes), np.uint8)
    if blocks.column_bits == 8:
        plain[:, -GROUP:] = groups
    else:
        for start in range(0, len(groups), batch := _BATCH_BYTES // GROUP):
            values = _transpose(groups[start : start + batch])
            data = np.zeros((blocks.nbytes, values.shape[1]), np.uint8)
            bitfields.write_field(data, blocks.codes, values)
            plain[start : start + batch] = data.T
    plain[:, :2].view(np.float16)[:, 0] = scales.ravel()
    return plain.reshape(len(codes), -1)


def _quantize_to_blocks(values: np.ndarray, matrix: Matrix) -> np.ndarray:
    from flashstream.store.quantize import quantize  # lazily: copying blocks needs no Numba

    return pack_blocks(*quantize(values, matrix), matrix)


def encode_rows(values: np.ndarray, matrix: Matrix) -> np.ndarray:
    """Encode `values` [row, input] as uint8 [row, vector_bytes]."""
    values = _pad_to_shape(values, len(values), matrix.padded_length)
    if not matrix.is_quantized:
        return np.ascontiguousarray(_narrow_floats(values, matrix)).view(np.uint8)
    return block_order.to_stored_order(_quantize_to_blocks(values, matrix), matrix)


def encode_columns(values: np.ndarray, matrix: Matrix) -> tuple[np.ndarray, np.ndarray | None]:
    """Encode `values` [output, column] as [column, vector_bytes] and any side table chunks."""
    column_count = values.shape[1]
    values = _pad_to_shape(values, matrix.padded_length, round_up(column_count, GROUP))
    if not matrix.is_quantized:
        return _transpose(_narrow_floats(values, matrix)[:, :column_count]).view(np.uint8), None
    columns, scales = transpose_blocks(_quantize_to_blocks(values, matrix), matrix)
    return columns[:column_count], scales


def _pack_stripes(codes: np.ndarray, bits: int, out: np.ndarray) -> None:
    """Pack `codes` [..., output] into `out` [..., vector_bytes], eight outputs per uint64."""
    shape = *out.shape[:-1], codes.shape[-1] // STRIPE
    stripes = out.view(np.uint64).reshape(*shape, -1)
    for byte, width, shift in layouts.get_plane_spans(bits, STRIPE):
        parts: np.ndarray = codes.view(np.uint64).reshape(*shape, 8 // width, -1)
        if width < bits:
            parts = parts >> shift & ((1 << width) - 1) * 0x0101010101010101
        shifted = (parts[..., index, :] << index * width for index in range(1, 8 // width))
        stripes[..., byte // 8 :][..., : parts.shape[-1]] = reduce(or_, shifted, parts[..., 0, :])


def transpose_blocks(plain: np.ndarray, matrix: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Rearrange `plain` [output, byte] losslessly into what `encode_columns` returns."""
    blocks, scaling = matrix.block_format, matrix.block_format.scaling
    plain = _pad_to_shape(plain, matrix.padded_length, plain.shape[1])
    plain = plain.reshape(len(plain), -1, blocks.nbytes)
    columns = np.empty((plain.shape[1], blocks.weight_count, matrix.vector_bytes), np.uint8)
    side = np.empty((*plain.shape[1::-1], scaling.without_codes.nbytes), np.uint8)
    for start in range(0, len(columns), batch := max(_BATCH_COLUMNS // blocks.weight_count, 1)):
        batch_blocks = plain[:, start : start + batch].swapaxes(0, 1)  # [block, output, byte]
        data = _transpose(np.ascontiguousarray(batch_blocks).reshape(-1, blocks.nbytes))
        codes = unpack_codes(data, blocks).reshape(blocks.weight_count, len(batch_blocks), -1)
        _pack_stripes(codes, blocks.column_bits, columns[start : start + batch].swapaxes(0, 1))
        scales = bitfields.read_field(data, scaling.used_bits.reshape(-1, 8))
        side[start : start + batch] = scales.T.reshape(*batch_blocks.shape[:2], -1)
    chunks = block_order.interleave(side[:, :, None], scaling.without_codes)[:, 0]
    return columns.reshape(-1, matrix.vector_bytes), chunks


def decode_rows(vectors: np.ndarray, matrix: Matrix) -> np.ndarray:
    """Decode `vectors` to float32 [row, input]. If `matrix` has bands, they must be complete."""
    if not matrix.is_quantized:
        return _widen_floats(vectors, matrix)
    blocks = matrix.block_format
    plain = block_order.to_plain_order(vectors, matrix).reshape(-1, blocks.nbytes)
    values = np.empty((len(plain), blocks.weight_count), np.float32)
    for start in range(0, len(plain), batch := _BATCH_BYTES // blocks.weight_count):
        data = _transpose(plain[start : start + batch])
        levels = decode_levels(unpack_codes(data, blocks), blocks, matrix.levels)
        values[start : start + batch] = apply_scaling(levels, data, blocks.scaling).T
    return values.reshape(len(vectors), -1)[:, : matrix.vector_length]


def decode_columns(vectors: np.ndarray, scales: np.ndarray | None, matrix: Matrix) -> np.ndarray:
    """Decode `vectors` and their side table chunks `scales` to float32 [column, output].

    `vectors` must start at the first column of a block.
    """
    if scales is None:
        return _widen_floats(vectors, matrix)
    blocks, scaling = matrix.block_format, matrix.block_format.scaling.without_codes
    padded = _pad_to_shape(vectors, round_up(len(vectors), blocks.weight_count), vectors.shape[1])
    stripe_bytes = STRIPE * blocks.column_bits // 8
    side_bytes = matrix.padded_length * scaling.nbytes
    stripes = padded.reshape(len(padded) // blocks.weight_count, -1, stripe_bytes)
    side = block_order.deinterleave(scales[None, :, :side_bytes], scaling)
    values = np.empty((len(stripes), blocks.weight_count, matrix.padded_length), np.float32)
    for index, data in enumerate(map(_transpose, stripes)):
        codes = bitfields.read_field(data, layouts.make_stripe_bits(blocks.column_bits))
        levels = decode_levels(codes.T.reshape(values.shape[1:]), blocks, matrix.levels)
        values[index] = apply_scaling(levels, side[0, :, index].T, scaling)
    return values.reshape(len(padded), -1)[: len(vectors), : matrix.vector_length]
