"""The layout of a thread's scratch memory in quantised matmuls, and their cache-blocking sizes.

A gemv reads the weights straight from memory. A gemm unpacks them once into a panel, which stays
in the L1 cache while every token uses it.
"""

from flashstream.kernels.cpu.runtime.abi import MAX_TASK_ROWS, SCRATCH_BYTES
from flashstream.store.layouts import BAND

PANEL_INPUTS = 512
TOKEN_BLOCK = 256  # inputs that stay in the L2 cache while all of a task's rows use them
PREFETCH_BYTES = 8192  # ahead of a gemv's reads
PADDING_ROWS = 4 * BAND  # after a task's rows: they pad its last tile, and are prefetched

INPUTS = 0  # each token's address
VECTORS = INPUTS + 8 * TOKEN_BLOCK
OUTPUT_OFFSETS = VECTORS + 8 * (MAX_TASK_ROWS + PADDING_ROWS)
PANEL = OUTPUT_OFFSETS + 8 * MAX_TASK_ROWS
# Only row-major matrices use these two; their panel is smaller than a column-major one's.
INTERLEAVED = SCRATCH_BYTES - BAND * PANEL_INPUTS * 2
SUMS = INTERLEAVED - TOKEN_BLOCK * 2 * BAND * 4
