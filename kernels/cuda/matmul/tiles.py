"""The tile sizes of the decode kernels."""

import math
from typing import NamedTuple

from flashstream.kernels.cuda.matmul.formats import MatrixFormat
from flashstream.kernels.cuda.runtime.driver import DeviceProperties
from flashstream.store.descriptors import GROUP
from flashstream.store.layouts import ceil_div

_MANY_MULTIPROCESSORS = 64
_STEP_COST = 1024  # of one pass through a kernel's loop, in inputs


class Tile(NamedTuple):
    token_count: int
    row_count: int
    input_count: int  # the same for any number of tokens, as it fixes the order of the sums
    warp_count: int


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def select_tile(
    properties: DeviceProperties,
    matrix: MatrixFormat,
    token_count: int = 1,
    up: MatrixFormat | None = None,
) -> Tile:
    """`up` is a second matrix of the same shape that takes the same tile."""
    block_weights = max(part.format.block_weights for part in (matrix, up or matrix))
    length = round_up_to_power_of_two(max(matrix.length, block_weights, GROUP))
    if properties.is_interpreted:
        row_count = math.gcd(256, matrix.block_rows)
        return Tile(1 if token_count == 1 else 8, row_count, min(length, 512), 1)
    # Fewer steps lower the latency, which matters only if a matrix leaves multiprocessors idle.
    max_inputs = 4096 if properties.multiprocessor_count >= _MANY_MULTIPROCESSORS else 2048
    sizes = {min(size, length, max_inputs if matrix.words else 1024) for size in (1024, 2048, 4096)}
    input_count = min(
        sorted(sizes), key=lambda size: ceil_div(matrix.length, size) * (size + _STEP_COST)
    )
    row_count = math.gcd(16 if matrix.words else 4, matrix.block_rows)
    weights_per_warp = 32 * (256 if matrix.words else 32)
    warp_count = max(row_count * input_count // weights_per_warp, 1)
    return Tile(1 if token_count == 1 else 4, row_count, input_count, warp_count)
