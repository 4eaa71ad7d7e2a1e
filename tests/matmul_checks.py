"""Check an encoding's matmul in every memory form. As a script: matmul_checks.py ENCODING..."""

import sys
from contextlib import closing

import numpy as np

from flashstream.kernels.cpu.device import CpuDevice
from flashstream.kernels.cpu.runtime.library import KernelLibrary, get_unit_name
from flashstream.kernels.ops import Placement
from flashstream.store import encode
from flashstream.store.block_order import to_stored_order
from flashstream.store.buffers import Tensor
from flashstream.store.encodings import ENCODINGS
from flashstream.store.layouts import BAND, GROUP, BlockOrder, Matrix, round_up
from flashstream.store.random_blocks import make_random_blocks
from flashstream.systems.machine import get_kernel_directory

LINE_ENCODINGS = ("q8", "q6", "q4", "q4z", "q2")  # those that stores have in `BlockOrder.LINES`


def list_forms(encoding):
    if not ENCODINGS[encoding].has_integer_levels:
        return ["plain", "columns"]
    return ["plain", "bands", "columns", "tiles", *["lines"] * (encoding in LINE_ENCODINGS)]


def make_layout(encoding, form, outputs, inputs):
    if form in ("columns", "tiles"):
        return Matrix(encoding, inputs, outputs, 1, by_columns=True)
    return Matrix(encoding, outputs, inputs, BAND if form == "bands" else 1, order=BlockOrder(form))


def load_library(encodings):
    layouts = (make_layout(item, form, 1, 1) for item in encodings for form in list_forms(item))
    return KernelLibrary(get_kernel_directory(), set(map(get_unit_name, layouts)), print)


def make_tensor(rows, width):
    """Return a tensor and its array, filled with NaN so that any use of padding shows."""
    memory = np.full((rows + 1, Tensor.get_stride(width) // 4), np.nan, np.float32)
    return Tensor(memory.ctypes.data, rows, width, memory.strides[0]), memory[:rows, :width]


def allocate_chunks(chunks):
    memory = np.full((len(chunks) + 1, chunks.shape[1] + 64), 255, np.uint8)
    memory[:-1, :-64] = chunks
    return memory.ctypes.data + memory.strides[0] * np.arange(len(chunks)), memory


def round_inputs(inputs, size):
    """Round `inputs` to 8 bits in groups of `size`, as the integer kernels do."""
    groups = np.pad(inputs, ((0, 0), (0, -inputs.shape[1] % size))).reshape(-1, size)
    abs_max = np.abs(groups).max(1, keepdims=True)
    codes = np.rint(groups * (np.float32(127) / abs_max))
    return (codes * abs_max.astype(float) / 127).reshape(len(inputs), -1)[:, : inputs.shape[1]]


def encode_chunks(weights, layout):
    """Return the chunks and side table of `layout`, from plain blocks or floats in `weights`."""
    if layout.by_columns:
        convert = encode.transpose_blocks if layout.is_quantized else encode.encode_columns
        return convert(weights, layout)
    vectors = (to_stored_order if layout.is_quantized else encode.encode_rows)(weights, layout)
    return vectors.reshape(-1, layout.vectors_per_chunk * layout.vector_bytes), None


def run_matmul(device, weights, layout, form, values):
    """Return `values` times `weights`, and for a matrix of rows, its middle row from `embed`."""
    chunks, scales = encode_chunks(weights, layout)
    addresses, _chunks = allocate_chunks(chunks)
    scale_addresses, _scales = allocate_chunks(chunks if scales is None else scales)
    sizes = np.zeros(round_up(layout.vector_count, GROUP), np.int64)
    tile, count = np.empty(chunks.size, np.uint8), layout.block_weights
    if (
        form == "tiles" and layout.vector_count >= 2 * count
    ):  # a tile between columns in disk layout
        device.ops.repack_tile(layout, addresses[count : 2 * count], tile.ctypes.data)
        addresses[count], sizes[count // GROUP : 2 * count // GROUP] = tile.ctypes.data, count
    outputs, inputs = (layout.vector_length, layout.vector_count)[:: 1 if layout.by_columns else -1]
    (x, x_array), (y, y_array) = make_tensor(*values.shape), make_tensor(len(values), outputs)
    (packed, _packed), (row, row_array) = make_tensor(*values.shape), make_tensor(1, inputs)
    x_array[:] = values
    matrix = device.ops.bind_matrix(
        layout, Placement(addresses, scale_addresses, tile_sizes=sizes * layout.by_columns)
    )
    device.ops.matmul(matrix, device.ops.pack_input(x, matrix, packed), y, 0, layout.vector_count)
    if not layout.by_columns:
        device.ops.embed(matrix, outputs // 2, 1.0, row)
    device.synchronize()
    return y_array, row_array[0]


def check_encoding(library, encoding, seed):
    """Compare with float64. Quantised results must be bit-identical in every form and batch."""
    random, blocks = np.random.default_rng(seed), ENCODINGS[encoding].block_format
    tokens, outputs, inputs = (int(random.integers(2, limit)) for limit in (16, 400, 1300))
    if blocks:
        inputs = inputs if encoding in LINE_ENCODINGS else round_up(inputs, blocks.weight_count)
        weights = make_random_blocks(blocks, outputs, inputs, random, 1.0)
        expected = encode.decode_rows(weights, make_layout(encoding, "plain", outputs, inputs))
    else:  # values that every float format represents exactly
        weights = expected = np.rint(random.normal(size=(outputs, inputs)) * 32).astype("f") / 32
    values = random.normal(size=(tokens, inputs)).astype("f")
    values[-1] = np.sign(expected[0]) + (expected[0] == 0)  # maximises the integer sums
    is_integer = ENCODINGS[encoding].has_integer_levels
    rounded = round_inputs(values, blocks.sub_block_size) if is_integer else values
    results = []
    with closing(CpuDevice(library, 2)) as device:
        for form in list_forms(encoding):
            layout = make_layout(encoding, form, outputs, inputs)
            batched, row = run_matmul(device, weights, layout, form, values)
            single, _ = run_matmul(device, weights, layout, form, values[-1:])
            pair, _ = run_matmul(device, weights, layout, form, values[:2])  # too few for `smmla`
            np.testing.assert_allclose(batched, rounded @ expected.T.astype(float), 2e-6, 3e-4)
            np.testing.assert_array_equal(single[0], batched[-1])
            np.testing.assert_array_equal(pair, batched[:2])
            if not layout.by_columns:
                np.testing.assert_array_equal(row, expected[outputs // 2])
            results.append(batched)
    for item in results if is_integer else ():
        np.testing.assert_array_equal(item, results[0])


if __name__ == "__main__":
    library = load_library(sys.argv[1:])
    for name in sys.argv[1:]:
        for seed in range(3):
            check_encoding(library, name, seed)
