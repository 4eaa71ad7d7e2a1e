"""Memory layouts that the compiled kernels share with the Python code that launches them."""

import struct
from functools import cache


@cache
def float_to_bits(value: float) -> int:
    """Return the bits of `value` as a float32, for use as a launch argument."""
    return struct.unpack("i", struct.pack("f", value))[0]


# The int64 fields of a launch. `TASK_MULTIPLIER` is 0, or the address of an int64 that multiplies
# `TASK_COUNT` at dispatch. A launch with a negative count is a branch: if that int64 is set, the
# queue goes back by that many launches.
KERNEL, TASK_COUNT, TASK_MULTIPLIER, ARGUMENTS = range(4)
MAX_ARGUMENTS = 15
LAUNCH_WORDS = ARGUMENTS + MAX_ARGUMENTS
MAX_LOOP_LAUNCHES = 16

# The int64 fields of a graph break: the count of launches before it, the count that must complete
# before its flag is read, and the flag's address.
BREAK_POSITION, BREAK_AWAITED, BREAK_FLAG, BREAK_WORDS = range(4)

# The pool's int64 counters, on separate cache lines.
CLAIMED, FINISHED, PUBLISHED, CURRENT_LAUNCH, FIRST_TASK = 0, 16, 32, 33, 34  # tasks
DISPATCHED, DISPATCH_LOCK, SUBMITTED, QUEUE = 35, 36, 48, 49  # launches
BREAK_INDEX, REPLAY_POSITION = 50, 51  # the graph break and the launch at which a replay returned
LAUNCH_TICK, PARALLEL_TICKS = 37, 17  # the current launch's start; the sum over parallel launches
# A *stall* is a loop of one launch, which waits for a read: its start or 0, and the sum of all.
STALL_TICK, STALL_TICKS = 38, 39
SERVICE_FUNCTION, SERVICE_STATE = 64, 65  # as in `ReadService`
SPIN_TICKS, THREAD_COUNT = 66, 67
IS_SUSPENDED, IS_DISCARDING = 68, 69  # the host is handling a stall; launches are skipped
CONTROL_WORDS = 80
QUEUE_CAPACITY = 512
USABLE_CAPACITY = QUEUE_CAPACITY - MAX_LOOP_LAUNCHES  # a branch may run finished launches again

# The int64 fields of a matrix. Its 16 int8 levels fill the last two.
CHUNKS, PER_CHUNK, OFFSET, VECTOR_BYTES, LENGTH, SCALE_CHUNKS = range(6)
IN_BANDS = 6  # whether its rows are stored in `BlockOrder.BANDS`
SELECTED_COUNTS, SELECTION_GROUP_SIZE, TILE_SIZES = 7, 8, 9  # 0, or as in `Placement`
OUTPUT_STRIDE = 10  # floats from one row's output to the next: 2 for interleaved matrices
BLOCK_ROWS = 11  # rows per block of a block-diagonal matrix, or 0
LEVELS = 12
MATRIX_WORDS = LEVELS + 2

# The int64 fields of a quantised encoding's routine table: sizes, then functions.
BLOCK_WEIGHTS, BLOCK_BYTES, SUB_BLOCK, STRIPE_BYTES = range(4)
RECORD_BYTES = 4  # per sub-block of a quantised input
PANEL_STRIDE = 5  # bytes per sub-block of a band in a panel
PANEL_SCALES = 6  # the offset of the scales in those bytes
TILE_BANDS = 7  # bands per call of `GEMM_PANEL`
QUANTIZE, GEMM_PANEL = 8, 9
GEMV_BAND, UNPACK_BAND = 10, 11
INTERLEAVE, DECODE, GEMV_SCATTERED_ROWS = 12, 13, 14  # only for rows
GEMV_COLUMNS, UNPACK_COLUMNS, UNPACK_SCALES, MAKE_BANDS = range(12, 16)  # only for columns

# The int64 fields of `RouterParams`.
SCORING, NORMALIZES_OVER_ALL, WEIGHT_SCALE, GROUPS = range(4)
GROUPS_PER_TOKEN, CHOICE_BIAS, EXPERT_SCALES = range(4, 7)
SCORINGS = "softmax", "sigmoid", "sqrt_softplus"
GATES = "sigmoid", "silu", "plain"

CONVOLUTION_TASK_CHANNELS = 256
QUERY_TILE = 6  # queries that share each load of keys and values
KEY_BLOCK = 512  # tokens whose keys and values stay in the L2 cache for all of a task's queries
TASK_QUERY_FLOATS = 12 << 10  # the maximum size of a task's queries
KV_STORE_TASK_TOKENS = 64
CHECKSUM_TASK_BYTES = 256 << 10
CACHE_LINE_BYTES = 64
MAX_TASK_ROWS = 1024
BLOCK_TASK_ROWS = 512  # the maximum for a block-diagonal matrix
SCRATCH_BYTES = 192 << 10  # per thread
