"""PyTorch's file format from before version 1.6, which torch itself no longer loads safely.

A file is five pickles: three of a header, the tensors, and the keys of their storages. Each storage
then follows as its length and its elements.
"""

import mmap
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import torch

_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}


class _StorageView(NamedTuple):
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _WeightsOnlyUnpickler(pickle.Unpickler):
    """Imports nothing that the file names, so it can build only plain data."""

    storage_dtypes: dict[str, torch.dtype]  # by storage key

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *fields: _StorageView(*fields[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a weight file")

    def persistent_load(self, storage_id: Any) -> str:
        _, dtype, key, _, _, view = storage_id
        if view or dtype not in _STORAGES.values():
            raise pickle.UnpicklingError(f"the storage {key} has an unsupported type or is a view")
        self.storage_dtypes[key] = getattr(torch, dtype)
        return key


def load_legacy_pickle(path: Path) -> dict[str, torch.Tensor]:
    """Return the tensors in `path`, memory-mapped."""
    dtypes: dict[str, torch.dtype] = {}
    with path.open("rb") as file:

        def load_next() -> Any:
            unpickler = _WeightsOnlyUnpickler(file)
            unpickler.storage_dtypes = dtypes
            return unpickler.load()

        if load_next() != _MAGIC:
            raise pickle.UnpicklingError("it is not a PyTorch file")
        _, _, content, keys = (load_next() for _ in range(4))
        offset = file.tell()  # before mmap, which moves the file position on Windows
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    storages = {}
    for key in keys:
        count, dtype = int.from_bytes(data[offset : offset + 8], "little"), dtypes[key]
        if count:
            storages[key] = torch.frombuffer(data, dtype=dtype, count=count, offset=offset + 8)
        else:
            storages[key] = torch.empty(0, dtype=dtype)
        offset += 8 + count * dtype.itemsize
    return {
        name: storages[view.storage].as_strided(view.shape, view.strides, view.offset)
        for name, view in (content.items() if isinstance(content, dict) else ())
        if isinstance(view, _StorageView)
    }
