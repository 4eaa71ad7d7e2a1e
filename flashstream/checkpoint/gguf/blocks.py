"""A GGUF file's quantised tensors: copied where a store has their type, and otherwise decoded."""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np
from gguf import quants

from flashstream.checkpoint.formats.tensors import FLOATS, INTEGERS, FileTensor, LazyTensor
from flashstream.checkpoint.formats.weight_file import WeightFile
from flashstream.checkpoint.gguf.tensor_types import TYPES_BY_NAME
from flashstream.errors import CheckpointError
from flashstream.store.dequantize import get_float8_table
from flashstream.store.descriptors import WORD, FloatFormat
from flashstream.store.encode import decode_rows
from flashstream.store.encodings import GGUF_ENCODINGS, SCALED_NVFP4, get_block_format
from flashstream.store.layouts import Matrix, ceil_div

_DECODED_WEIGHTS = 1 << 18  # per batch, so that the package's temporaries stay in the CPU cache
_FP8 = "F8_E4M3"
# For the types whose scales are a separate tensor: the encoding that holds both.
_SCALED_ENCODINGS = {"NVFP4": SCALED_NVFP4, _FP8: _FP8}


class QuantizedTensor(FileTensor):
    is_quantized = True

    @property
    def encoding(self) -> str | None:
        return GGUF_ENCODINGS[self.dtype].name if self.dtype in GGUF_ENCODINGS else None

    def read_blocks(self, rows: range, columns: range) -> np.ndarray:
        *_, block_weights, block_bytes = TYPES_BY_NAME[self.dtype]
        start, end = columns.start // block_weights, ceil_div(columns.stop, block_weights)
        return self.read_bytes(rows, start * block_bytes, end * block_bytes)

    def _decode_blocks(self, blocks: np.ndarray) -> np.ndarray:
        if not (codec := getattr(quants, self.dtype, None)):
            raise CheckpointError(f"{self} is {self.dtype}, which the gguf package cannot decode")
        codec.init_grid()
        return codec.dequantize_blocks(blocks)

    def read_floats(self, rows: range, columns: range) -> np.ndarray:
        *_, block_weights, block_bytes = TYPES_BY_NAME[self.dtype]
        blocks = self.read_blocks(rows, columns).reshape(-1, block_bytes)
        values = np.empty((len(blocks), block_weights), np.float32)
        with np.errstate(all="ignore"):
            for start in range(0, len(blocks), step := _DECODED_WEIGHTS // block_weights):
                values[start : start + step] = self._decode_blocks(blocks[start : start + step])
        offset = columns.start % block_weights
        return values.reshape(len(rows), -1)[:, offset : offset + len(columns)]


@cache
def _make_plane_table(code_bits: int) -> np.ndarray:
    """Return uint32 [65,536], which maps a word's low half from packed order to plane order."""
    halves, table = np.arange(1 << 16, dtype=np.uint32), np.zeros(1 << 16, np.uint32)
    for index in range(16 // code_bits):
        codes = halves >> index * code_bits & (1 << code_bits) - 1
        table |= codes << index % WORD * 8 + index // WORD * code_bits
    return table


class PackedCodesTensor(QuantizedTensor):
    """Q1_0 or Q2_0. The store has each word's codes in planes, and the file has them packed."""

    def read_blocks(self, rows: range, columns: range) -> np.ndarray:
        blocks, descriptor = super().read_blocks(rows, columns), get_block_format(self.dtype)
        table = _make_plane_table(descriptor.column_bits)
        halves = blocks.view(np.uint16).reshape(-1, descriptor.nbytes // 2)[:, 1:]
        halves[:] = (table.take(halves[:, ::2]) | table.take(halves[:, 1::2]) << 4).view(np.uint16)
        return blocks

    def _decode_blocks(self, blocks: np.ndarray) -> np.ndarray:
        block_weights = get_block_format(self.dtype).weight_count
        return decode_rows(blocks, Matrix(self.dtype, len(blocks), block_weights, 1))


class GgufFp8Tensor(QuantizedTensor):
    """FP8 weights, in blocks with a scale of 1, which `GgufScaledTensor` replaces."""

    def _read_codes(self, rows: range, columns: range) -> np.ndarray:
        codes = self.read_bytes(rows, columns.start, columns.stop)
        if codes.size and (codes.max() == 0xFF or codes.view(np.int8).max() == 0x7F):
            raise self.make_not_finite_error()
        return codes

    def read_blocks(self, rows: range, columns: range) -> np.ndarray:
        descriptor, codes = get_block_format(_FP8), self._read_codes(rows, columns)
        if padding := -len(columns) % descriptor.weight_count:
            codes = np.pad(codes, ((0, 0), (0, padding)))
        blocks = np.empty((codes.size // descriptor.weight_count, descriptor.nbytes), np.uint8)
        blocks[:, :WORD].view(np.float32)[:] = 1
        blocks[:, WORD:] = codes.reshape(len(blocks), -1)
        return blocks.reshape(len(rows), -1)

    def read_floats(self, rows: range, columns: range) -> np.ndarray:
        return get_float8_table(FloatFormat.E4M3)[self._read_codes(rows, columns)]


def open_tensor(
    name: str, file: WeightFile, shape: tuple[int, ...], dtype: str, span: range
) -> FileTensor:
    default = FileTensor if dtype in FLOATS or dtype in INTEGERS else QuantizedTensor
    classes = {"Q1_0": PackedCodesTensor, "Q2_0": PackedCodesTensor, _FP8: GgufFp8Tensor}
    return classes.get(dtype, default)(name, file, shape, dtype, span)


class GgufScaledTensor(LazyTensor):
    """NVFP4 or FP8 weights, times the file's scale for the tensor, each expert or each row."""

    is_quantized = True

    def __init__(self, weights: LazyTensor, scales: LazyTensor) -> None:
        super().__init__(weights.name, weights.path, weights.shape)
        self._weights, self._scales = weights, scales
        row_count, scale_count = math.prod(self.shape[:-1]), math.prod(scales.shape)
        if scale_count not in (expected := sorted({1, math.prod(self.shape[:-2]), row_count})):
            raise CheckpointError(
                f"{scales} has {scale_count} values; expected {' or '.join(map(str, expected))}"
            )
        self._rows_per_scale = row_count // scale_count

    def _read_scales(self, rows: range) -> np.ndarray:
        """Return float32 [len(rows), 1]. It is not cached, as a large model has 10**8 rows."""
        scale_indexes = np.arange(rows.start, rows.stop) // self._rows_per_scale
        start, end = scale_indexes[[0, -1]] // self._scales.shape[-1] + [0, 1]
        values = self._scales.as_view().slice_rows(int(start), int(end - start)).read().ravel()
        return values[scale_indexes - start * self._scales.shape[-1], None]

    @property
    def encoding(self) -> str:
        return _SCALED_ENCODINGS[str(self._weights.encoding)]

    def read_blocks(self, rows: range, columns: range) -> np.ndarray:
        count = ceil_div(len(columns), get_block_format(self.encoding).weight_count)
        blocks = self._weights.read_blocks(rows, columns).reshape(len(rows), count, -1)
        scales = self._read_scales(rows).view(np.uint8)[:, None].repeat(count, 1)
        if self.encoding == _FP8:
            blocks[..., :WORD] = scales
        else:
            blocks = np.concatenate([blocks, scales], 2)
        return blocks.reshape(len(rows), -1)

    def read_floats(self, rows: range, columns: range) -> np.ndarray:
        return self._weights.read_floats(rows, columns) * self._read_scales(rows)


def attach_scales(tensors: dict[str, LazyTensor]) -> Iterator[LazyTensor]:
    """Yield `tensors` joined with their scales. Drop input scales, as inputs are not rounded."""
    scaled_names = (name for name, t in tensors.items() if t.encoding in _SCALED_ENCODINGS)
    stems = {name.removesuffix(".weight") for name in scaled_names}
    for name, tensor in tensors.items():
        stem, _, suffix = name.rpartition(".")
        if stem in stems and suffix == "weight" and (scales := tensors.get(f"{stem}.scale")):
            yield GgufScaledTensor(tensor, scales)
        elif stem not in stems or suffix not in ("scale", "input_scale"):
            yield tensor
