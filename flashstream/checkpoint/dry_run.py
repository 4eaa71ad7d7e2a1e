"""Predict a model's store from its config or headers, without reading any weight."""

from pathlib import Path
from typing import Any

from flashstream.architecture.serialization import serialize_architecture
from flashstream.checkpoint.families import create_family, mtp
from flashstream.checkpoint.footprint import estimate_tokenizer_bytes
from flashstream.checkpoint.formats.files import read_json
from flashstream.checkpoint.formats.tensor_index import TensorIndex
from flashstream.checkpoint.formats.tensors import LazyTensor, TensorView
from flashstream.checkpoint.settings import Settings, read_quantization
from flashstream.checkpoint.source import CheckpointSource
from flashstream.checkpoint.table_planning import make_table_specs
from flashstream.store.layouts import Table
from flashstream.store.manifest import StorePart, TableEntry
from flashstream.store.roles import TableKey, TableRole

TOKENIZER_BYTES_PER_TOKEN = 64  # of its JSON, where its size is not known


class _PlaceholderTensors(TensorIndex):
    """An index that has any tensor that is requested, in the type that `config` implies."""

    def __init__(self, directory: Path, config: dict[str, Any]) -> None:
        super().__init__(directory, [])
        scheme, dtype = read_quantization(config)[0], config.get("dtype", config.get("torch_dtype"))
        is_fp4 = scheme == "FP8" and config.get("expert_dtype") == "fp4"
        self._lossless_encoding = "f32" if scheme == "FP8" or dtype == "float32" else "bf16"
        self._expert_encoding = "Q4_0" if scheme == "INT4" else "MXFP4" if is_fp4 else None
        self._is_mxfp4 = scheme == "MXFP4"

    def __contains__(self, name: str) -> bool:
        return self._is_mxfp4 and name.endswith("_blocks")

    def get(self, name: str, *shape: int) -> TensorView:
        tensor = LazyTensor(name, self.path, shape)
        tensor.lossless_encoding = self._lossless_encoding
        if name.split("|")[0] in self:
            tensor.block_encoding = "MXFP4"
        elif ".experts." in name:
            tensor.block_encoding = self._expert_encoding
        return tensor.as_view()


def predict_store_part(source: CheckpointSource, quant: str) -> StorePart:
    path = source.path
    if path.is_dir():
        config = read_json(path / "config.json")
        family, text_config = create_family(config), Settings(config).get_section("text_config")
        if any(text_config.values.get(key, config.get(key)) for key in mtp.LAYER_COUNT_KEYS):
            family.enable_mtp()
        tensors: TensorIndex = _PlaceholderTensors(path, config)
    else:
        checkpoint = source.open()
        family, tensors = checkpoint.family, checkpoint.tensors
    architecture = family.architecture
    nbytes = estimate_tokenizer_bytes(path) or architecture.vocab_size * TOKENIZER_BYTES_PER_TOKEN
    tables = [spec.table for spec in make_table_specs(family, tensors, quant, sampling=None)]
    tables += [side for table in tables if (side := table.side_scales)]
    tables.append(Table.for_bytes(TableKey(TableRole.TOKENIZER), "json", nbytes))
    info = {"name": source.name, "model": serialize_architecture(architecture)}
    return StorePart("", "", info, {table.name: TableEntry(table, "", "", "") for table in tables})
