"""Lazy tensors, and views that read a range of rows and columns without loading the rest."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import numpy as np

from flashstream.checkpoint.formats.weight_file import StridedRange, WeightFile
from flashstream.errors import CheckpointError
from flashstream.store.dequantize import decode_floats
from flashstream.store.encodings import get_block_format
from flashstream.store.layouts import ceil_div

FLOATS = {"F32": ("f32", "<f4"), "F16": ("f16", "<f2"), "BF16": ("bf16", "<u2")}
INTEGERS = {"I64": "<i8", "I32": "<i4"}
_COMPARED_WEIGHTS = 1 << 18  # per batch
_READ_AHEAD_BYTES = 20 << 20


class LazyTensor:
    """A tensor in any file format, read on demand as a matrix with its leading axes flattened."""

    lossless_encoding = "f32"  # the narrowest floats that hold its values
    is_quantized = False
    block_encoding: str | None = None  # what `encoding` returns, unless a subclass computes that

    def __init__(self, name: str, path: Path, shape: tuple[int, ...]) -> None:
        self.name, self.path, self.shape = name, path, shape or (1,)

    def __str__(self) -> str:
        return f"the tensor {self.name} in {self.path}"

    def make_not_finite_error(self) -> CheckpointError:
        return CheckpointError(f"{self} holds NaN or infinity; download or export it again")

    def read_floats(self, rows: range, columns: range) -> np.ndarray:
        """Return float32 [row, column]. Raise CheckpointError for an unreadable tensor."""
        raise NotImplementedError

    def read_integers(self, rows: range) -> np.ndarray:
        raise CheckpointError(f"{self} must have the dtype int32 or int64")

    @property
    def encoding(self) -> str | None:
        """The store encoding that can hold this tensor's quantised values exactly, if any."""
        return self.block_encoding

    def read_blocks(self, rows: range, columns: range) -> np.ndarray:
        """Return uint8 [row, byte]: plain blocks of `encoding`. A partial FP8 block is
        zero-padded.
        """
        raise NotImplementedError

    def as_view(self) -> "TensorView":
        return TensorView(self, range(math.prod(self.shape[:-1])), range(self.shape[-1]))

    def equals(self, other: "LazyTensor") -> bool:
        left, right = self.as_view(), other.as_view()
        step = _COMPARED_WEIGHTS // max(left.column_count, 1) + 1
        return self.shape == other.shape and all(
            np.array_equal(
                left.slice_rows(start, step).read(), right.slice_rows(start, step).read()
            )
            for start in range(0, left.row_count, step)
        )


class FileTensor(LazyTensor):
    """Rows of equal length, which fill the bytes `span` of a file."""

    def __init__(
        self, name: str, file: WeightFile, shape: tuple[int, ...], dtype: str, span: range
    ) -> None:
        super().__init__(name, file.path, shape)
        self.dtype, self._file, self._span = dtype, file, span
        self._stride = len(span) // max(math.prod(shape[:-1]), 1)
        self.lossless_encoding = FLOATS[dtype][0] if dtype in FLOATS else "f32"

    def read_bytes(self, rows: range, start: int, end: int) -> np.ndarray:
        """Return bytes `start` to `end` of each of `rows`."""
        raw = np.empty((len(rows), end - start), np.uint8)
        offset = self._span.start + rows.start * self._stride + start
        runs = StridedRange(offset, len(rows), end - start, self._stride)
        if raw.size and not self._file.read(self._span, runs, raw):
            raise CheckpointError(f"{self.path} ends inside the tensor {self.name}")
        return raw

    def read_integers(self, rows: range) -> np.ndarray:
        if self.dtype not in INTEGERS:
            return super().read_integers(rows)
        return self.read_bytes(rows, 0, self._stride).view(INTEGERS[self.dtype])

    def read_floats(self, rows: range, columns: range) -> np.ndarray:
        if self.dtype == "F8_E8M0":  # only an exponent
            exponents = self.read_bytes(rows, columns.start, columns.stop) - np.int32(127)
            return np.ldexp(np.float32(1), exponents)
        if self.dtype not in FLOATS:
            raise CheckpointError(
                f"{self} is {self.dtype}, which is not supported; use the original checkpoint or "
                "a GGUF file"
            )
        dtype = np.dtype(FLOATS[self.dtype][1])
        start, end = columns.start * dtype.itemsize, columns.stop * dtype.itemsize
        raw = self.read_bytes(rows, start, end).view(dtype)
        if self.dtype == "BF16":
            return np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
        return raw.astype(np.float32, copy=False)


class MappedTensor(LazyTensor):
    def __init__(self, inner: LazyTensor, transform: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__(inner.name, inner.path, inner.shape)
        self._inner, self._transform, self.is_quantized = inner, transform, inner.is_quantized

    def read_floats(self, rows: range, columns: range) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self._transform(self._inner.read_floats(rows, columns))


class ReadAheadTensor(LazyTensor):
    """Buffers the blocks of upcoming columns, since each column slice costs a read per row.

    Columns must be requested in ascending order, and always for the same rows.
    """

    def __init__(self, inner: LazyTensor) -> None:
        super().__init__(inner.name, inner.path, inner.shape)
        self._inner, self._columns, self._buffer = inner, range(0), np.empty(0, np.uint8)
        self.block_encoding = inner.encoding

    def read_blocks(self, rows: range, columns: range) -> np.ndarray:
        assert self.encoding
        block_format = get_block_format(self.encoding)
        weights, nbytes = block_format.weight_count, block_format.nbytes
        if columns.stop > self._columns.stop:
            column_count = max(_READ_AHEAD_BYTES // (nbytes * len(rows)) * weights, len(columns))
            self._columns = range(columns.start, min(columns.start + column_count, self.shape[-1]))
            del self._buffer  # before the read, so that only one is in memory
            self._buffer = self._inner.read_blocks(rows, self._columns)
        start = (columns.start - self._columns.start) // weights * nbytes
        return self._buffer[:, start : start + ceil_div(len(columns), weights) * nbytes].copy()


@dataclass(frozen=True)
class TensorView:
    """A rectangular slice of a `LazyTensor`, optionally transposed."""

    tensor: LazyTensor
    row_range: range
    column_range: range
    is_transposed: bool = False

    @property
    def row_count(self) -> int:
        return len(self.column_range if self.is_transposed else self.row_range)

    @property
    def column_count(self) -> int:
        return len(self.row_range if self.is_transposed else self.column_range)

    def transpose(self) -> "TensorView":
        return replace(self, is_transposed=not self.is_transposed)

    def slice_rows(self, start: int, count: int) -> "TensorView":

        if self.is_transposed:
            return replace(self, column_range=self.column_range[start : start + count])
        return replace(self, row_range=self.row_range[start : start + count])

    def split_rows(self, *sizes: int) -> list["TensorView"]:
        """Split the rows into views of `sizes`, repeating that pattern to the last row."""
        sizes *= self.row_count // sum(sizes)
        return list(map(self.slice_rows, accumulate(sizes, initial=0), sizes))

    def map(self, transform: Callable[[np.ndarray], np.ndarray]) -> "TensorView":
        return replace(self, tensor=MappedTensor(self.tensor, transform))

    def _require_finite(self, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            raise self.tensor.make_not_finite_error()
        return values

    def read(self) -> np.ndarray:
        values = self._require_finite(self.tensor.read_floats(self.row_range, self.column_range))
        return values.T if self.is_transposed else values

    def get_copyable_encoding(self, by_columns: bool) -> str | None:
        """Return the tensor's encoding if this view has complete blocks along the
        matrix's inputs.
        """
        if not (encoding := self.tensor.encoding) or self.is_transposed != by_columns:
            return None
        block_format, columns = get_block_format(encoding), self.column_range
        alignment = 1 if block_format.has_float_levels else block_format.weight_count
        return None if columns.start % alignment or len(columns) % alignment else encoding

    def read_blocks(self) -> np.ndarray:
        """Return plain blocks with a row for each output, even if `is_transposed`."""
        assert self.tensor.encoding
        plain = self.tensor.read_blocks(self.row_range, self.column_range)
        scaling = get_block_format(self.tensor.encoding).scaling
        for factor in scaling.factors:
            self._require_finite(decode_floats(plain.reshape(-1, scaling.nbytes).T, factor))
        return plain

    def check_first_row(self) -> None:
        """Fail early on NaN, which a diverged training run leaves throughout a tensor."""
        TensorView(self.tensor, self.row_range[:1], self.column_range).read()
