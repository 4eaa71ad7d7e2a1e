"""Random vectors in any encoding, and their decoded values."""

import numpy as np

from flashstream.store.block_order import to_stored_order
from flashstream.store.encode import decode_columns, decode_rows, encode_rows, transpose_blocks
from flashstream.store.layouts import Matrix
from flashstream.store.random_blocks import make_random_blocks


def _make_random_floats(name: str, matrix: Matrix, random: np.random.Generator) -> np.ndarray:
    """Return [vector, weight], scaled to keep activations near 1."""
    normal = random.standard_normal((matrix.vector_count, matrix.vector_length), np.float32)
    if name == "decay":
        return -np.exp(normal - 2)
    if name == "sinks":
        return 2 + normal  # significant next to a few dozen keys
    if name.endswith("_bias") or name == "taps":
        return 0.4 * normal
    if "norm" in name or "scale" in name:
        return 1 + 0.2 * normal
    return normal * (matrix.vector_count if matrix.by_columns else matrix.vector_length) ** -0.5


def make_random_vectors(
    name: str, matrix: Matrix, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return uint8 [vector, vector_bytes], and the side table's chunks if `matrix` has one."""
    if not matrix.is_quantized:
        return encode_rows(_make_random_floats(name, matrix, random), matrix), None
    outputs, inputs = matrix.vector_count, matrix.vector_length
    if matrix.by_columns:
        outputs, inputs = inputs, outputs
    plain = make_random_blocks(matrix.block_format, outputs, inputs, random, inputs**-0.5)
    if not matrix.by_columns:
        return to_stored_order(plain, matrix), None
    columns, scales = transpose_blocks(plain, matrix)
    return columns[: matrix.vector_count], scales


def decode_vectors(vectors: np.ndarray, scales: np.ndarray | None, matrix: Matrix) -> np.ndarray:
    if matrix.by_columns:
        return decode_columns(vectors, scales, matrix)
    return decode_rows(vectors, matrix)
