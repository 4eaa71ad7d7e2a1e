"""The inputs of a table, and their encoding into its chunks one slab at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise

import numpy as np

from flashstream.checkpoint.formats.tensors import ReadAheadTensor, TensorView
from flashstream.store.block_order import to_stored_order
from flashstream.store.encode import encode_columns, encode_rows, transpose_blocks
from flashstream.store.layouts import GROUP, Matrix, Table, round_up

SLAB_WEIGHTS = 1 << 20

type Stacks = Sequence[Sequence[TensorView]]


@dataclass(frozen=True)
class MatrixInput:
    """The vectors of a matrix. Stacks are concatenated, and a stack's views are interleaved."""

    stacks: Stacks
    is_copied: bool = False  # whether quantised blocks are copied without requantisation

    @property
    def views(self) -> list[TensorView]:
        return [view for stack in self.stacks for view in stack]

    @property
    def slab_weights(self) -> int:
        """The weights per read. It is larger for blocks (small) and columns (a read per row)."""
        return SLAB_WEIGHTS * (4 if self.is_copied or self.views[0].is_transposed else 1)

    def iter_view_fractions(self) -> Iterator[tuple[TensorView, float, float]]:
        """Yield each view, with the fractions of the matrix between which it is read."""
        bounds = [0, *accumulate(len(stack) * stack[0].row_count for stack in self.stacks)]
        for stack, (start, end) in zip(self.stacks, pairwise(bounds), strict=True):
            yield from ((view, start / bounds[-1], end / bounds[-1]) for view in stack)

    def _read_vectors(self, start: int, end: int) -> np.ndarray:
        """Return vectors `start` to `end`, as plain blocks if `is_copied` and else as float32."""
        arrays, stack_start = [], 0
        for stack in self.stacks:
            vector_count = len(stack) * stack[0].row_count
            low, high = max(start - stack_start, 0), min(end - stack_start, vector_count)
            if low < high:
                views = (v.slice_rows(low // len(stack), (high - low) // len(stack)) for v in stack)
                parts = [view.read_blocks() if self.is_copied else view.read() for view in views]
                arrays.append(np.stack(parts, 1).reshape(high - low, -1) if parts[1:] else parts[0])
            stack_start += vector_count
        return np.concatenate(arrays) if arrays[1:] else arrays[0]

    def _encode_slab(
        self, start: int, end: int, matrix: Matrix
    ) -> tuple[np.ndarray, np.ndarray | None]:
        values = self._read_vectors(start, end)
        if self.is_copied and matrix.by_columns:
            columns, scales = transpose_blocks(values, matrix)
            return columns[: end - start], scales
        if self.is_copied:
            return to_stored_order(values, matrix), None
        if matrix.by_columns:
            return encode_columns(np.ascontiguousarray(values.T), matrix)
        return encode_rows(np.ascontiguousarray(values), matrix), None

    def encode_chunks(self, matrix: Matrix, chunks: range, scales: list[np.ndarray]) -> np.ndarray:
        """Return the bytes of `matrix` in `chunks`, and append any side scales to `scales`."""
        out = np.zeros((len(chunks) * matrix.vectors_per_chunk, matrix.vector_bytes), np.uint8)
        offset = chunks.start * matrix.vectors_per_chunk
        end = min(offset + len(out), matrix.vector_count)
        slab_vectors = round_up(max(self.slab_weights // matrix.vector_length, 1), 8 * GROUP)
        for start in range(offset, end, slab_vectors):
            vectors, slab_scales = self._encode_slab(start, min(start + slab_vectors, end), matrix)
            if slab_scales is not None:
                scales.append(slab_scales)
            out[start - offset : start - offset + len(vectors)] = vectors
        return out.reshape(len(chunks), -1)

    def with_read_ahead(self) -> "MatrixInput":
        """Return an equivalent input that buffers columns, valid for one sequential pass."""
        view = self.views[0]
        if not (self.is_copied and view.is_transposed):
            return self
        return replace(self, stacks=[[replace(view, tensor=ReadAheadTensor(view.tensor))]])


class ConcatenatedInput(MatrixInput):
    """Vectors whose elements come from several views. A stack's elements are interleaved."""

    def iter_view_fractions(self) -> Iterator[tuple[TensorView, float, float]]:
        return ((view, 0, 1) for view in self.views)

    def _read_vectors(self, start: int, end: int) -> np.ndarray:
        stacks = ([v.slice_rows(start, end - start).read() for v in stack] for stack in self.stacks)
        return np.hstack([np.stack(parts, -1).reshape(end - start, -1) for parts in stacks])


@dataclass
class TableSpec:
    """A table to write, and the input of each of its matrices."""

    table: Table
    inputs: dict[str, MatrixInput]
    is_adjusted: bool = False  # whether a sample of the weights made it differ from the default
    # Returns float specs to replace all that share this function: a layer's, or a matrix's.
    make_unquantized: Callable[[], list["TableSpec"]] | None = None

    @property
    def tables(self) -> list[Table]:
        return [table for table in (self.table, self.table.side_scales) if table]

    @property
    def quantized_matrices(self) -> list[Matrix]:
        """The matrices that are quantised here, as opposed to copied."""
        matrices = self.table.matrices.items()
        return [m for name, m in matrices if m.is_quantized and not self.inputs[name].is_copied]

    def iter_batches(self, scales: list[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the table's chunks in batches, and append their side scales to `scales`."""
        table, matrices = self.table, self.table.matrices.values()
        inputs = {name: self.inputs[name].with_read_ahead() for name in table.matrices}
        chunk_weights = max(matrix.vectors_per_chunk * matrix.vector_length for matrix in matrices)
        batch_chunks = max(1, max(data.slab_weights for data in inputs.values()) // chunk_weights)
        if any(matrix.by_columns for matrix in matrices):
            batch_chunks = round_up(batch_chunks, 8 * GROUP)
        for start in range(0, table.chunk_count, batch_chunks):
            chunks = range(start, min(start + batch_chunks, table.chunk_count))
            batch = np.zeros((len(chunks), table.chunk_bytes), np.uint8)
            for matrix, data in zip(matrices, inputs.values(), strict=True):
                batch[:, matrix.offset : matrix.end] = data.encode_chunks(matrix, chunks, scales)
            yield batch


def group_specs(specs: Iterable[TableSpec]) -> Iterator[list[TableSpec]]:
    """Yield the runs of `specs` that fall back to floats together."""
    return (list(group) for _, group in groupby(specs, lambda spec: spec.make_unquantized))
