"""One matrix of a predictor, encoded for the store."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from flashstream.store.block_order import to_stored_order
from flashstream.store.encode import decode_rows, encode_rows, pack_blocks
from flashstream.store.encodings import ENCODINGS
from flashstream.store.layouts import GROUP, BlockOrder, Matrix
from flashstream.store.quantize import quantize
from flashstream.store.roles import TableKey
from flashstream.store.writer import StoreWriter, pack_table

BATCH_ROWS = 1024  # bounds the temporary arrays
DAMPING = 0.1  # of the mean variance, as inputs differ on text that calibration never saw


def split_rows(row_count: int) -> list[slice]:
    return [slice(start, start + BATCH_ROWS) for start in range(0, row_count, BATCH_ROWS)]


def _create_layout(weights: np.ndarray, encoding: str) -> Matrix:
    row_count, width = weights.shape
    rows_per_chunk, levels = min(row_count, GROUP), ENCODINGS[encoding].levels
    order = BlockOrder.select(encoding, rows_per_chunk)
    return Matrix(encoding, row_count, width, rows_per_chunk, levels=levels, order=order)


@dataclass
class PredictorStage:
    matrix: Matrix
    vectors: np.ndarray

    @classmethod
    def encode(cls, weights: np.ndarray, encoding: str) -> Self:
        matrix = _create_layout(weights, encoding)
        batches = (weights[rows].astype(np.float32) for rows in split_rows(len(weights)))
        return cls(matrix, np.concatenate([encode_rows(batch, matrix) for batch in batches]))

    @classmethod
    def encode_with_gptq(cls, weights: np.ndarray, encoding: str, covariance: np.ndarray) -> Self:
        """Quantise `weights` a column at a time, with error feedback (GPTQ, arXiv 2210.17323).

        `covariance` is that of the inputs. Each column's error moves to the correlated columns.
        """
        matrix = _create_layout(weights, encoding)
        padding = ((0, 0), (0, matrix.padded_length - matrix.vector_length))
        codes, scales = quantize(np.pad(weights, padding), matrix)
        variances = np.diag(covariance)
        order = np.argsort(-variances)
        damped = covariance[order][:, order].astype(np.float64)
        damped[np.diag_indices(len(order))] += DAMPING * variances.mean() + 1e-12
        feedback = np.linalg.cholesky(np.linalg.inv(damped))
        feedback = (feedback / np.diag(feedback)).astype(np.float32)
        levels = np.array(matrix.levels, np.float32)
        group_scales = scales.T.astype(np.float32, order="C")
        midpoints = (levels[1:] + levels[:-1])[:, None] / 2
        column_codes = np.empty(weights.shape[::-1], np.uint8)
        errors = weights.T[order]  # each row holds weights until it is rounded, then their errors
        for start in range(0, len(order), GROUP):
            group = slice(start, start + GROUP)
            errors[group] -= feedback[group, :start] @ errors[:start]
            for index, column in enumerate(order[group], start):
                errors[index] -= feedback[index, start:index] @ errors[start:index]
                scale = group_scales[column // GROUP]
                scaled = errors[index] / np.where(scale, scale, 1)
                column_codes[column] = (scaled > midpoints).sum(0, np.uint8)
                errors[index] -= levels[column_codes[column]] * scale
        codes[:, : matrix.vector_length] = column_codes.T
        return cls(matrix, to_stored_order(pack_blocks(codes, scales, matrix), matrix))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Multiply `x` by the matrix as the kernels do, with `x` quantised to 8 bits."""
        quantized = PredictorStage.encode(x, "q8")
        x = decode_rows(quantized.vectors, quantized.matrix)[: len(x)]
        y = np.empty((len(x), len(self.vectors)), "f")
        for rows in split_rows(len(self.vectors)):
            y[:, rows] = x @ decode_rows(self.vectors[rows], self.matrix).T
        return y[:, : self.matrix.vector_count]


def write_stages(writer: StoreWriter, key: TableKey, stages: dict[str, PredictorStage]) -> None:
    table, chunks = pack_table(key, {name: (s.matrix, s.vectors) for name, s in stages.items()})
    writer.write_table(table, [chunks])


def write_floats(writer: StoreWriter, key: TableKey, arrays: dict[str, np.ndarray]) -> None:
    """Write the table `key`, with each of `arrays` flattened to one `f32` vector."""
    stages = {name: PredictorStage.encode(a.reshape(1, -1), "f32") for name, a in arrays.items()}
    write_stages(writer, key, stages)
