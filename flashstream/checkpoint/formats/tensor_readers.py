"""Read tensors from safetensors and PyTorch files, including FP8, MXFP4 and INT4 ones."""

import json
import math
import operator
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from flashstream.checkpoint.formats.files import MAX_JSON_BYTES, require_file
from flashstream.checkpoint.formats.tensors import FileTensor, LazyTensor
from flashstream.checkpoint.formats.weight_file import WeightFile
from flashstream.checkpoint.settings import PER_TENSOR_BLOCK
from flashstream.errors import CheckpointError
from flashstream.store.dequantize import get_float8_table
from flashstream.store.descriptors import FloatFormat
from flashstream.store.encode import decode_rows
from flashstream.store.layouts import GROUP, Matrix, ceil_div

_HEADER_ERRORS = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
_SHARD = re.compile(r"(.*)\.shard_\d+")


def _make_e4m3_table() -> np.ndarray:
    magnitudes = np.append(get_float8_table(FloatFormat.UE4M3)[:0x7F], np.nan)
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


class Fp8Tensor(LazyTensor):
    """E4M3 codes, with a scale for each `block` of rows and columns of each matrix."""

    _VALUES = _make_e4m3_table()

    def __init__(self, codes: FileTensor, scales: LazyTensor, block: list[int]) -> None:
        super().__init__(codes.name, codes.path, codes.shape)
        self._codes, self._scales, self._block = codes, scales, block
        expected = (*codes.shape[:-2], *map(ceil_div, codes.shape[-2:], block))
        self._scale_rows = expected[-2]
        if scales.shape != expected and math.prod(scales.shape + expected) != 1:
            raise CheckpointError(
                f"{scales} has the shape {list(scales.shape)}, but weight_block_size in "
                f"config.json implies {list(expected)}"
            )

    def read_floats(self, rows: range, columns: range) -> np.ndarray:
        matrix, row = np.divmod(np.arange(rows.start, rows.stop), self.shape[-2])
        row_indices = matrix * self._scale_rows + row // self._block[0]
        scale_rows = range(row_indices[0], row_indices[-1] + 1)
        scales = self._scales.read_floats(scale_rows, range(self._scales.shape[-1]))
        scales = scales[:, np.arange(columns.start, columns.stop) // self._block[1]]
        values = self._VALUES.take(self._codes.read_bytes(rows, columns.start, columns.stop))
        values *= scales[row_indices - row_indices[0]]
        return values


class _FourBitTensor(LazyTensor):
    """4-bit codes in groups of 32, as the blocks of an encoding: a scale, then 16 bytes."""

    def _read_groups(self, rows: range) -> tuple[np.ndarray, np.ndarray]:
        """Return the bytes of each group's scale, and those of its codes."""
        raise NotImplementedError

    def read_blocks(self, rows: range, columns: range) -> np.ndarray:
        """Repack adjacent nibbles into GGUF's order, where a byte's codes are 16 apart."""
        scales, pairs = self._read_groups(rows)
        wide = pairs.reshape(-1, GROUP // 2).astype("<u2")
        codes = (wide | wide << 4) & 0x0F0F
        packed = (codes[:, : GROUP // 4] | codes[:, GROUP // 4 :] << 4).view(np.uint8)
        plain = np.hstack([scales.reshape(len(packed), -1), packed])
        window = slice(columns.start // GROUP, ceil_div(columns.stop, GROUP))
        return plain.reshape(len(rows), -1, plain.shape[1])[:, window].reshape(len(rows), -1)

    def read_floats(self, rows: range, columns: range) -> np.ndarray:
        assert self.encoding
        matrix = Matrix(self.encoding, len(rows), self.shape[-1], 1)
        with np.errstate(all="ignore"):
            values = decode_rows(self.read_blocks(rows, range(matrix.vector_length)), matrix)
        return values[:, columns.start : columns.stop]


class Mxfp4Tensor(_FourBitTensor):
    """FP4 codes, with a power-of-two scale for each group."""

    lossless_encoding, block_encoding = "bf16", "MXFP4"

    def __init__(self, blocks: FileTensor, scales: FileTensor) -> None:
        shapes = (*scales.shape, GROUP // 2), (*scales.shape[:-1], scales.shape[-1] * GROUP // 2)
        if blocks.shape not in shapes or {blocks.dtype, scales.dtype} - {"U8", "I8", "F8_E8M0"}:
            raise CheckpointError(f"{blocks} does not match its MXFP4 scales")
        super().__init__(blocks.name, blocks.path, (*scales.shape[:-1], scales.shape[-1] * GROUP))
        self._blocks, self._scales = blocks, scales

    def _read_groups(self, rows: range) -> tuple[np.ndarray, np.ndarray]:
        group_count, row_bytes = self._scales.shape[-1], self._blocks.shape[-1]
        file_rows_per_row = group_count * GROUP // 2 // row_bytes
        file_rows = range(rows.start * file_rows_per_row, rows.stop * file_rows_per_row)
        codes = self._blocks.read_bytes(file_rows, 0, row_bytes)
        return self._scales.read_bytes(rows, 0, group_count), codes


class Int4Tensor(_FourBitTensor):
    """The pack-quantized format of compressed-tensors. Its codes are those of Q4_0."""

    block_encoding = "Q4_0"

    def __init__(self, packed: FileTensor, scales: LazyTensor) -> None:
        shape = (*packed.shape[:-1], packed.shape[-1] * 8)  # codes in an int32
        scale_count = scales.shape[-1]
        if scales.shape[:-1] != shape[:-1] or not scale_count or shape[-1] % (scale_count * GROUP):
            raise CheckpointError(f"{packed} does not match its INT4 scales")
        super().__init__(packed.name, packed.path, shape)
        self._packed, self._scales = packed, scales

    def _read_groups(self, rows: range) -> tuple[np.ndarray, np.ndarray]:
        scales = self._scales.read_floats(rows, range(self._scales.shape[-1]))
        scales = scales.repeat(self.shape[-1] // GROUP // scales.shape[1], 1)
        with np.errstate(over="ignore"):  # infinity is refused when the blocks are read
            scale_bytes = scales.astype("<f2").view(np.uint8)
        return scale_bytes, self._packed.read_bytes(rows, 0, self.shape[-1] // 2)


class PickledTensor(LazyTensor):
    def __init__(self, name: str, path: Path, tensor: Any) -> None:
        super().__init__(name, path, tuple(tensor.shape))
        self._tensor = tensor
        encodings = {"torch.float16": "f16", "torch.bfloat16": "bf16"}
        self.lossless_encoding = encodings.get(str(tensor.dtype), "f32")

    def read_floats(self, rows: range, columns: range) -> np.ndarray:
        if not self._tensor.is_floating_point() or self._tensor.element_size() == 1:
            raise CheckpointError(f"{self} is {self._tensor.dtype}, which is not supported")
        matrix = self._tensor.detach().reshape(-1, self.shape[-1])
        window = matrix[rows.start : rows.stop, columns.start : columns.stop]
        return np.array(window.float().numpy())


def _iter_pickled_tensors(path: Path) -> Iterator[LazyTensor]:
    try:
        import torch

        from flashstream.checkpoint.formats.legacy_pickle import load_legacy_pickle
    except ImportError:
        raise CheckpointError(f"reading {path} needs torch; run pip install torch") from None
    try:
        if zipfile.is_zipfile(path):
            content = torch.load(path, "cpu", weights_only=True, mmap=True)
        else:
            content = load_legacy_pickle(path)
    except pickle.UnpicklingError as error:
        message = f"{path} is corrupt, or holds more than weights; code in checkpoints is never run"
        raise CheckpointError(message) from error
    except Exception as error:  # a corrupt pickle can fail in any way
        raise CheckpointError(f"{path} is truncated or corrupt; download it again") from error
    for name, tensor in content.items() if isinstance(content, dict) else ():
        if isinstance(tensor, torch.Tensor):
            yield PickledTensor(str(name), path, tensor)


def _check_safetensors(file: WeightFile, header: dict[str, Any], data_start: int) -> None:
    """Validate `header`. The library can do so only against a complete file."""
    if file.is_complete:
        with safe_open(file.path, "numpy"):
            return
    ends = [data_start]
    for fields in sorted(header.values(), key=lambda fields: fields["data_offsets"]):
        start, end = (data_start + operator.index(offset) for offset in fields["data_offsets"])
        bits = int(match[0]) if (match := re.search(r"\d+", fields["dtype"])) else 8
        if start != ends[-1] or 8 * (end - start) != bits * math.prod(fields["shape"]):
            raise ValueError("its tensors' shapes and data_offsets disagree")
        ends.append(end)
    if ends[-1] != file.size:
        raise ValueError(f"it has {file.size:,} bytes instead of {ends[-1]:,}")


def iter_tensors(file: WeightFile) -> Iterator[LazyTensor]:
    require_file(path := file.path)
    if path.suffix != ".safetensors":
        yield from _iter_pickled_tensors(path)
        return
    try:
        with path.open("rb") as opened:
            if (size := int.from_bytes(opened.read(8), "little")) > MAX_JSON_BYTES:
                raise ValueError(f"its header has {size:,} bytes")
            header = json.loads(opened.read(size))
        header.pop("__metadata__", None)
        _check_safetensors(file, header, 8 + size)
    except (SafetensorError, *_HEADER_ERRORS) as error:
        message = f"{path} is truncated or corrupt ({error}); download it again"
        raise CheckpointError(message) from error
    for name, fields in header.items():
        span = range(*(8 + size + offset for offset in fields["data_offsets"]))
        yield FileTensor(name, file, tuple(fields["shape"]), fields["dtype"], span)


def attach_scales(
    tensors: dict[str, LazyTensor], block: list[int]
) -> Iterator[tuple[str, LazyTensor]]:
    """Join each quantised tensor with its scales, which may be in another file."""

    joined, consumed = dict(tensors), set[str]()

    def get_scales(tensor: LazyTensor, *names: str) -> Any:
        name = next((alias for alias in names if alias in tensors), names[0])
        if name not in tensors:
            raise CheckpointError(f"{tensor} lacks its scales, {name}; a shard may be missing")
        consumed.add(name)
        return tensors[name]

    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        if not isinstance(tensor, FileTensor):
            continue
        if tensor.dtype == "F8_E4M3" and block:
            if shard := _SHARD.fullmatch(module):  # a table's shards share one scale
                scales = get_scales(tensor, f"{shard[1]}.weight_scale")
            else:
                scales = get_scales(tensor, f"{name}_scale_inv", f"{module}.scale")
            joined[name] = Fp8Tensor(tensor, scales, PER_TENSOR_BLOCK if shard else block)
            # These quantise activations to FP8, which this runtime never does.
            consumed |= {f"{name.removesuffix('weight')}{x}_scale" for x in ("input", "activation")}
        elif tensor.dtype == "I8" and block:  # DeepSeek V4's FP4
            joined[name] = Mxfp4Tensor(tensor, get_scales(tensor, f"{module}.scale"))
        elif name.endswith("_blocks"):
            scales_name = name[: -len("blocks")] + "scales"
            joined[name] = Mxfp4Tensor(tensor, get_scales(tensor, scales_name))
        elif tensor.dtype == "I32" and name.endswith("_packed"):
            weight_name = name.removesuffix("_packed")
            joined[weight_name] = Int4Tensor(tensor, get_scales(tensor, f"{weight_name}_scale"))
            consumed |= {name, f"{weight_name}_shape"}
    return ((name, tensor) for name, tensor in joined.items() if name not in consumed)
