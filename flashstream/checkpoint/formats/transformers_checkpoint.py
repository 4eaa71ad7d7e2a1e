"""A checkpoint as transformers saves it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from flashstream.checkpoint.families import create_family
from flashstream.checkpoint.formats import files, unused_tensors
from flashstream.checkpoint.formats.base import Checkpoint
from flashstream.checkpoint.formats.tensor_index import EMBEDDINGS, HEAD, TensorIndex, get_submodel
from flashstream.checkpoint.formats.tensor_readers import attach_scales, iter_tensors
from flashstream.checkpoint.formats.tensors import LazyTensor
from flashstream.checkpoint.formats.weight_file import WeightFile
from flashstream.checkpoint.settings import Settings, read_quantization
from flashstream.checkpoint.tokenizer.text_config import read_text_config
from flashstream.errors import CheckpointError


class TransformersCheckpoint(Checkpoint):
    def __init__(self, path: Path, open_file: Callable[[Path], WeightFile]) -> None:
        self.path, self.config = path, files.read_json(path / "config.json")
        self.family = create_family(self.config)
        self.quant_scheme, block = read_quantization(self.config)
        weight_map, stored = files.read_weight_map(path), dict[str, LazyTensor]()
        weight_paths = files.list_weight_files(path)
        entry_name = files.INDEX if weight_map else weight_paths[0].name
        Settings(self.config).require_value("transformers_weights", entry_name)
        for file in weight_paths:
            for tensor in iter_tensors(open_file(file)):
                if tensor.name in stored and not weight_map:
                    raise CheckpointError(
                        f"{tensor} is also in {stored[tensor.name].path}; move the file that is "
                        "not the model's"
                    )
                if tensor.name not in stored or path / weight_map.get(tensor.name, "") == file:
                    stored[tensor.name] = tensor
        normalize = self.family.normalize_tensor_name
        names = (*map(normalize, stored), *(weight_map.keys() - stored))
        self.skipped = sorted(filter(None, set(map(get_submodel, names))))
        text_model = {name: t for name, t in stored.items() if not get_submodel(normalize(name))}
        joined = attach_scales(text_model, block)
        self.tensors = TensorIndex(path, ((normalize(name), tensor) for name, tensor in joined))
        self.family.complete_architecture(self.tensors)
        if self.family.architecture.embedding.tied:
            self._untie_distinct_head()

    def _untie_distinct_head(self) -> None:
        """As in transformers, a stored head that differs overrides tie_word_embeddings."""
        stored = self.tensors.original
        embedding = next((stored[name] for name in EMBEDDINGS if name in stored), None)
        if embedding and HEAD in stored:
            self.tensors.used_names.add(HEAD)
            if not embedding.equals(stored[HEAD]):
                self.family.untie_head()

    def check_unused_tensors(self) -> None:
        if (self.path / files.ADAPTER).exists() and self.tensors.by_name == self.tensors.original:
            raise CheckpointError(
                f"{self.path} also holds an adapter, which transformers would apply; name the same "
                f"directory in `convert --lora` to merge it, or move {files.ADAPTER} away"
            )
        unused_tensors.reject_unused_module_tensors(self.tensors)
        unused = self.tensors.list_unused()
        submodels = {get_submodel(tensor.name) for tensor in unused}  # an unused `mtp`
        self.skipped = sorted({*self.skipped, *filter(None, submodels)})
        names = [tensor.name for tensor in unused if not get_submodel(tensor.name)]
        self.skipped += unused_tensors.summarize_names(names, len(self.family.architecture.layers))

    def read_text_setup(self) -> tuple[bytes | None, dict[str, Any]]:
        return read_text_config(self.path, self.config)
