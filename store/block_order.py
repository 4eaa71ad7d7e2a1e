"""Convert between rows of plain blocks and the `BlockOrder` in which a matrix is stored."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from flashstream.store.descriptors import WORD, Scaling
from flashstream.store.layouts import BAND, LANES, BlockOrder, Matrix


def _iter_element_runs(scaling: Scaling) -> Iterator[tuple[int, int, str]]:
    """Yield the start offset, end offset and dtype of each run of elements of equal size."""
    start = 0
    for size, run in groupby(scaling.element_sizes):
        end = start + size * len(list(run))
        yield start, end, f"u{size}"
        start = end


def interleave(plain: np.ndarray, scaling: Scaling) -> np.ndarray:
    """Reorder [band, row, block, byte] to [band, block, byte], with rows innermost per element."""
    bands, rows, count, nbytes = plain.shape
    mixed = np.empty((bands, count, rows * nbytes), np.uint8)
    for start, end, dtype in _iter_element_runs(scaling):
        target = mixed[..., rows * start : rows * end].view(dtype).reshape(bands, count, -1, rows)
        target[:] = plain[..., start:end].view(dtype).transpose(0, 2, 3, 1)
    return mixed


def deinterleave(mixed: np.ndarray, scaling: Scaling) -> np.ndarray:
    """Invert `interleave`."""
    bands, count, rows = len(mixed), mixed.shape[1], mixed.shape[2] // scaling.nbytes
    plain = np.empty((bands, rows, count, scaling.nbytes), np.uint8)
    for start, end, dtype in _iter_element_runs(scaling):
        source = mixed[..., rows * start : rows * end].view(dtype).reshape(bands, count, -1, rows)
        plain[..., start:end].view(dtype)[:] = source.transpose(0, 3, 1, 2)
    return plain


def to_stored_order(plain: np.ndarray, matrix: Matrix) -> np.ndarray:
    """Reorder `plain` [row, vector_bytes] for storage, padding the last band with zero rows."""
    if matrix.order is BlockOrder.PLAIN:
        return plain
    if matrix.order is BlockOrder.LINES:
        stored = np.zeros((len(plain), matrix.vector_bytes), np.uint8)
        stored[:, _get_line_offsets(matrix)] = plain
        return stored
    if padding_rows := -len(plain) % BAND:
        plain = np.pad(plain, ((0, padding_rows), (0, 0)))
    bands = plain.reshape(len(plain) // BAND, BAND, -1, matrix.block_format.nbytes)
    return interleave(bands, matrix.block_format.scaling).reshape(plain.shape)


def _get_line_offsets(matrix: Matrix) -> np.ndarray:
    """Return the stored offset of each byte of a plain row: codes, then scales, then biases."""
    scaling, block_count = matrix.block_format.scaling, matrix.padded_length // matrix.block_weights
    block, code_bytes = np.arange(block_count), WORD * scaling.element_sizes.count(WORD)
    line_start = block // LANES * LANES
    line_bytes = WORD * np.minimum(block_count - line_start, LANES)
    offsets, line_index = [], 0
    for element_offset, size in zip(scaling.element_offsets, scaling.element_sizes, strict=True):
        if size == WORD:
            offset = line_start * code_bytes + line_index * line_bytes + block % LANES * WORD
            line_index += 1
        else:
            offset = block_count * (code_bytes + element_offset) + block * size
        offsets.append(offset[:, None] + np.arange(size))
    return np.hstack(offsets).ravel()


def to_plain_order(stored: np.ndarray, matrix: Matrix) -> np.ndarray:
    """Invert `to_stored_order`."""
    if matrix.order is BlockOrder.PLAIN:
        return stored
    if matrix.order is BlockOrder.LINES:
        return stored[:, _get_line_offsets(matrix)]
    bands = stored.reshape(len(stored) // BAND, -1, BAND * matrix.block_format.nbytes)
    return deinterleave(bands, matrix.block_format.scaling).reshape(stored.shape)
