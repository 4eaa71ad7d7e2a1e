"""A GGUF file's header, through the gguf package."""

import math
import struct
from typing import Any

import numpy as np
from gguf import GGUFReader, GGUFValueType, ReaderField

from flashstream.checkpoint.formats.files import require_file
from flashstream.checkpoint.formats.tensors import FileTensor
from flashstream.checkpoint.formats.weight_file import WeightFile
from flashstream.checkpoint.gguf.blocks import open_tensor
from flashstream.checkpoint.gguf.tensor_types import get_tensor_type
from flashstream.errors import CheckpointError

MAX_ENTRIES = 1 << 16  # tensors, or settings
MAX_ARRAY = 1 << 22
MAX_HEADER_BYTES = 256 << 20
_LENGTH = struct.Struct("<Q")


class _InvalidHeaderError(ValueError):
    """The header is invalid, regardless of any bytes that have not been fetched."""


class _HeaderReader(GGUFReader):
    """The package makes two arrays for each token, which costs a large vocabulary 1 GB and 10 s."""

    def __init__(self, file: WeightFile) -> None:
        self._file, self.file_tensors = file, list[FileTensor]()
        super().__init__(file.path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + int(count) > MAX_HEADER_BYTES:
            raise _InvalidHeaderError(f"its header claims more than {MAX_HEADER_BYTES >> 20} MiB")
        return super()._get(offset, dtype, count, override_order)

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """The package maps the data, which may not be on this machine, and lacks newer types."""
        for field in fields:
            *_, dimensions, (type_id,), (offset,) = (part.tolist() for part in field.parts)
            description = f"the tensor {field.name} in {self._file.path}"
            tensor_type, shape = get_tensor_type(type_id, description), tuple(dimensions[::-1])
            if shape and shape[-1] % tensor_type.block_weights:
                raise _InvalidHeaderError(
                    f"the rows of {field.name} are not whole {tensor_type.name} blocks"
                )
            nbytes = math.prod(shape) // tensor_type.block_weights * tensor_type.block_bytes
            span = range(start := int(start_offs) + offset, start + nbytes)
            if span.stop > self._file.size:
                raise _InvalidHeaderError("it ends inside a tensor")
            tensor = open_tensor(field.name, self._file, shape, tensor_type.name, span)
            self.file_tensors.append(tensor)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, offset = self.data.data[:MAX_HEADER_BYTES], orig_offs + 12
        value_type, count = struct.unpack_from("<IQ", data, orig_offs)
        if count > MAX_ARRAY:
            raise _InvalidHeaderError(f"it claims a list of {count:,} values")
        values = []
        if value_type == GGUFValueType.STRING:
            for _ in range(count):
                start, offset = offset + 8, offset + 8 + _LENGTH.unpack_from(data, offset)[0]
                values.append(str(data[start:offset], "utf-8", "replace"))
        else:
            dtype = self.gguf_scalar_to_np[GGUFValueType(value_type)]
            numbers = np.frombuffer(data, dtype, count, offset)
            values, offset = numbers.tolist(), offset + numbers.nbytes
        return offset - orig_offs, [values], [0], [GGUFValueType.ARRAY]


class TruncatedHeaderError(CheckpointError):
    """The header could not be parsed, perhaps because only its start has been fetched."""


def read_header(file: WeightFile) -> tuple[dict[str, Any], list[FileTensor]]:
    require_file(path := file.path)
    with path.open("rb") as opened:
        magic, version, *counts = struct.unpack("<4sIQQ", opened.read(24).ljust(24, b"\0"))
    if magic != b"GGUF" or version not in (2, 3):
        raise CheckpointError(f"{path} is not a little-endian GGUF file of version 2 or 3")
    try:
        if max(counts) > MAX_ENTRIES:
            raise _InvalidHeaderError(f"it claims {max(counts):,} entries")
        reader = _HeaderReader(file)
        settings = {
            name: field.parts[-1] if field.types == [GGUFValueType.ARRAY] else field.contents()
            for name, field in reader.fields.items()
        }
    except (ValueError, KeyError, IndexError, OverflowError, struct.error) as error:
        is_final = isinstance(error, _InvalidHeaderError)
        raise (CheckpointError if is_final else TruncatedHeaderError)(
            f"{path} is truncated or corrupt ({error}); download it again"
        ) from error
    return settings, reader.file_tensors
