"""Repacks resident weights, so that each kernel reads memory sequentially.

On disk a neuron's rows and column are adjacent. A tile holds a range of neurons with all the rows
of each matrix, and then all the columns, in the layout that the device multiplies fastest.

In both classes, `chunk_addresses` is the table's int64 [chunk], and `memory` is the bytes of the
chunks from `start` on. `addresses` and `sizes` are the arrays of a `Placement`.
"""

import numpy as np

from flashstream.kernels.ops import Repacker
from flashstream.store.layouts import BAND, GROUP, BlockOrder, Matrix, Table, ceil_div
from flashstream.store.roles import TableRole

TILE_NEURONS = 256


def _get_integer_matrices(table: Table) -> list[Matrix]:
    return [matrix for matrix in table.matrices.values() if matrix.descriptor.has_integer_levels]


class TiledLayout:
    """The addresses of the neurons in each matrix of a quantised FFN."""

    def __init__(self, table: Table, repacker: Repacker) -> None:
        self._table, self._repacker = table, repacker
        self.addresses = {name: np.zeros(table.chunk_count, np.int64) for name in table.matrices}
        self.sizes = np.zeros(ceil_div(table.chunk_count, GROUP), np.int64)

    def reset_addresses(self, chunk_addresses: np.ndarray, start: int, end: int) -> None:
        """Record that neurons start..end are in their disk layout."""
        for addresses in self.addresses.values():
            addresses[start:end] = chunk_addresses[start:end]
        self.sizes[start // GROUP : ceil_div(end, GROUP)] = 0

    def repack(self, chunk_addresses: np.ndarray, start: int, memory: np.ndarray) -> None:
        """Repack `memory` in place, one tile at a time to keep the temporary copy small."""
        nbytes, tile_size = self._table.chunk_bytes, self._table.shuffle_window or TILE_NEURONS
        for index in range(0, len(memory) // nbytes, tile_size):
            tile = memory[index * nbytes :][: tile_size * nbytes]
            self._repack_tile(chunk_addresses[start + index :], start + index, tile)

    def _repack_tile(self, chunk_addresses: np.ndarray, start: int, memory: np.ndarray) -> None:
        count = len(memory) // self._table.chunk_bytes
        if count % self._table.block_chunks:
            return
        copy, target = memory.copy(), memory.ctypes.data
        copy_addresses = chunk_addresses[:count] + (copy.ctypes.data - target)
        for name, matrix in self._table.matrices.items():
            self._repacker.repack_tile(matrix, copy_addresses, target)
            neuron_bytes = matrix.vectors_per_chunk * matrix.vector_bytes
            addresses = target - matrix.offset + neuron_bytes * np.arange(count)
            self.addresses[name][start : start + count] = addresses
            target += count * neuron_bytes
        self.sizes[start // GROUP : (start + count) // GROUP] = count


class BandedLayout:
    """Which chunks of a table in an earlier store format have been repacked into bands."""

    def __init__(self, table: Table, repacker: Repacker, chunk_addresses: np.ndarray) -> None:
        self._table, self._repacker = table, repacker
        self.addresses = dict.fromkeys(table.matrices, chunk_addresses)
        self.sizes = np.zeros(table.chunk_count, np.int64)

    def reset_addresses(self, chunk_addresses: np.ndarray, start: int, end: int) -> None:
        self.sizes[start:end] = 0

    def repack(self, chunk_addresses: np.ndarray, start: int, memory: np.ndarray) -> None:
        matrices = _get_integer_matrices(self._table)
        for index, chunk in enumerate(memory.reshape(-1, self._table.chunk_bytes), start):
            copy = chunk.copy()
            for matrix in matrices:
                target = chunk.ctypes.data + matrix.offset
                self._repacker.repack_tile(matrix, np.array([copy.ctypes.data]), target)
            self.sizes[index] = 1


def create_repacked_layout(
    table: Table, repacker: Repacker | None, chunk_addresses: np.ndarray
) -> TiledLayout | BandedLayout | None:
    """Return the layout that `table` can be repacked into, if any."""
    if not (repacker and (matrices := _get_integer_matrices(table))):
        return None
    if table.role is TableRole.FFN:
        return TiledLayout(table, repacker) if len(matrices) == len(table.matrices) else None
    can_band = all(m.order is BlockOrder.LINES and not m.vectors_per_chunk % BAND for m in matrices)
    return BandedLayout(table, repacker, chunk_addresses) if can_band else None
