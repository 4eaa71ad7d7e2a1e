"""The arguments of matmul kernels, and the addresses of the rows, columns and inputs they use.

`matrix` is always the address of the int64 matrix fields that `abi.py` defines. Ranges are
half-open, and strides are in bytes.
"""

from typing import NamedTuple

from flashstream.kernels.cpu.codegen.vector import as_float_pointer, as_int_pointer, kernel_helper
from flashstream.kernels.cpu.runtime import abi
from flashstream.store.layouts import BAND, GROUP, STRIPE


class PackTask(NamedTuple):
    """Convert elements `start` to `end` of one row of `x` to a matmul's input format, in `y`."""

    task_index: int
    scratch: int
    routines: int  # the address of the encoding's routine table
    x: int
    x_stride: int
    y: int
    y_stride: int
    start: int
    end: int
    length: int  # elements from this index on are taken as zero
    row_indices: int  # the address of each task's row index, or 0 to use `task_index`


class MatmulTask(NamedTuple):
    """Multiply rows or columns `start` to `end` of `matrix` by `token_count` packed inputs.

    The last four fields are only for rows. With `experts`, each listed chunk is a separate matrix,
    and multiplies the tokens from its entry in `expert_offsets` to the next entry.
    """

    task_index: int
    scratch: int
    routines: int
    matrix: int
    start: int
    end: int
    task_size: int  # a task's rows are a multiple of this; for columns, output stripes per task
    x: int
    x_stride: int
    y: int
    y_stride: int
    token_count: int
    experts: int  # the address of an int64 list that has its length first, or 0
    expert_offsets: int
    input_rows: int  # the address of the row of `x` for each row of `y`, or 0 for the same row
    tasks_per_matrix: int


@kernel_helper
def get_pack_addresses(task: PackTask) -> tuple[int, int]:
    """Return the addresses of the task's first input element and of its output row."""
    row = as_int_pointer(task.row_indices)[task.task_index] if task.row_indices else task.task_index
    return task.x + row * task.x_stride + task.start * 4, task.y + row * task.y_stride


@kernel_helper
def compute_task_start(index: int, task_count: int, item_count: int, max_items: int) -> int:
    """Return the first item of task `index`. Each task gets from 1 to `max_items` items.

    Within those bounds, sizes fall linearly from 5/3 to 1/3 of the mean (trapezoid
    self-scheduling). Large tasks stream well, and small last ones let the threads finish together.
    """
    slack = min(max_items * task_count - item_count, item_count - task_count)
    taper = min(2 * item_count, 3 * slack) * (task_count - index)
    return index * (3 * task_count * item_count + taper) // (3 * task_count * task_count)


@kernel_helper
def resolve_rows(task: MatmulTask) -> tuple[int, int, int, int, int]:
    """Return the first row of the task's expert, its row range from there, and its token range."""
    # The experts take turns, so that the launch ends with the smallest task of each.
    matrix_count = as_int_pointer(task.experts)[0] if task.experts else 1
    index, matrix_index = task.task_index // matrix_count, task.task_index % matrix_count
    base, token_start, token_end, size = 0, 0, task.token_count, task.task_size
    if task.experts:
        expert = as_int_pointer(task.experts)[1 + matrix_index]
        offsets = as_int_pointer(task.expert_offsets)
        base = expert * as_int_pointer(task.matrix)[abi.PER_CHUNK]
        token_start, token_end = offsets[expert], offsets[expert + 1]
    item_count, max_items = (task.end - task.start + size - 1) // size, abi.MAX_TASK_ROWS // size
    split = task.tasks_per_matrix, item_count, max_items
    start = task.start + size * compute_task_start(index, *split)
    end = task.start + size * compute_task_start(index + 1, *split)
    return base, start, min(end, task.end), token_start, token_end


@kernel_helper
def count_stripes(matrix: int) -> int:
    return (as_int_pointer(matrix)[abi.LENGTH] + STRIPE - 1) // STRIPE


@kernel_helper
def list_vectors(matrix: int, start: int, count: int, end: int, out: int) -> None:
    """Write the addresses of `count` vectors from `start` to `out`, repeating vector `end - 1`."""
    fields = as_int_pointer(matrix)
    chunk = min(start, end - 1) // fields[abi.PER_CHUNK]
    index_in_chunk = min(start, end - 1) - chunk * fields[abi.PER_CHUNK]
    for index in range(count):
        base = as_int_pointer(fields[abi.CHUNKS])[chunk] + fields[abi.OFFSET]
        as_int_pointer(out)[index] = base + index_in_chunk * fields[abi.VECTOR_BYTES]
        if start + index + 1 < end:
            index_in_chunk += 1
            if index_in_chunk == fields[abi.PER_CHUNK]:
                chunk, index_in_chunk = chunk + 1, 0


@kernel_helper
def list_rows(matrix: int, start: int, end: int, padding: int, out: int, row_indices: int) -> int:
    """Write the selected rows' addresses to `out`, repeat the last `padding` times, and count them.

    `row_indices` receives their indices, unless the matrix has no selection.
    """
    fields, addresses, count = as_int_pointer(matrix), as_int_pointer(out), end - start
    list_vectors(matrix, start, count + padding, end, out)
    if not fields[abi.SELECTED_COUNTS]:
        return count
    count, group_rows = 0, fields[abi.SELECTION_GROUP_SIZE] * fields[abi.PER_CHUNK]
    for group in range(start // group_rows, (end + group_rows - 1) // group_rows):
        selected = as_int_pointer(fields[abi.SELECTED_COUNTS])[group] * fields[abi.PER_CHUNK]
        for row in range(max(group * group_rows, start), min(group * group_rows + selected, end)):
            addresses[count], as_int_pointer(row_indices)[count] = addresses[row - start], row
            count += 1
    for index in range(count, count + padding):
        addresses[index] = addresses[max(count - 1, 0)]
    return count


@kernel_helper
def count_selected_columns(matrix: int, group: int, group_size: int) -> int:
    counts = as_int_pointer(matrix)[abi.SELECTED_COUNTS]
    return as_int_pointer(counts)[group] if counts else group_size


@kernel_helper
def get_tile_size(matrix: int, chunk: int) -> int:
    """Return the chunk count of the tile that holds `chunk`, or 0 if it has its disk layout."""
    fields = as_int_pointer(matrix)
    index = chunk // GROUP if fields[abi.PER_CHUNK] < BAND else chunk  # neurons: an entry per group
    return as_int_pointer(fields[abi.TILE_SIZES])[index] if fields[abi.TILE_SIZES] else 0


@kernel_helper
def get_diagonal_block(matrix: int, row: int) -> int:
    """Return the index of the diagonal block that holds `row`, which selects its input range."""
    block_rows = as_int_pointer(matrix)[abi.BLOCK_ROWS]
    return row // block_rows if block_rows else 0


@kernel_helper
def list_inputs(x: int, stride: int, input_rows: int, start: int, count: int, out: int) -> None:
    """Write the addresses of the inputs of `count` tokens from `start` to `out`."""
    for token in range(count):
        row = as_int_pointer(input_rows)[start + token] if input_rows else start + token
        as_int_pointer(out)[token] = x + row * stride


@kernel_helper
def scatter_rows(
    matrix: int, sums: int, row_start: int, start: int, end: int, row_indices: int, y: int
) -> None:
    """Copy one token's float32 `sums` for entries `start` to `end` of `list_rows` to its row `y`.

    `row_start` and `row_indices` are the `start` and `row_indices` that `list_rows` received.
    """
    fields = as_int_pointer(matrix)
    has_selection, output_stride = fields[abi.SELECTED_COUNTS], fields[abi.OUTPUT_STRIDE]
    for index in range(start, end):
        row = as_int_pointer(row_indices)[index] if has_selection else row_start + index
        as_float_pointer(y)[row * output_stride] = as_float_pointer(sums)[index - start]
