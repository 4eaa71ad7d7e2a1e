"""Merge a PEFT LoRA adapter into tensors as they are read."""

import re
from pathlib import Path

import numpy as np

from flashstream.architecture import DeltaNet
from flashstream.checkpoint.formats import tensor_index
from flashstream.checkpoint.formats.base import Checkpoint, compute_files_key
from flashstream.checkpoint.formats.files import ADAPTER, ADAPTER_WEIGHTS, read_json
from flashstream.checkpoint.formats.tensor_index import EMBEDDINGS, HEAD, get_submodel
from flashstream.checkpoint.formats.tensor_readers import iter_tensors
from flashstream.checkpoint.formats.tensors import LazyTensor, TensorView
from flashstream.checkpoint.formats.weight_file import WeightFile
from flashstream.checkpoint.settings import Settings
from flashstream.errors import CheckpointError

_FACTOR = re.compile(r"(.*)\.lora_(embedding_)?([AB])(?:\.weight)?")
_INITS_THAT_MODIFY_BASE = ("pissa", "olora", "corda", "loftq", "astra", "lora_ga")
_UNSUPPORTED = (
    "use_dora",
    "lora_bias",
    "target_parameters",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)


class LoraMergedTensor(LazyTensor):
    def __init__(self, base: LazyTensor, left: TensorView, right: TensorView, scale: float) -> None:
        super().__init__(base.name, base.path, base.shape)
        self._base, self._left, self._right, self._scale = base, left, right.transpose(), scale
        self.is_quantized = base.is_quantized
        product_shape = left.row_count, right.column_count
        if base.shape != product_shape or left.column_count != right.row_count:
            raise CheckpointError(f"{left.tensor} does not match {base}; it is for another model")

    def read_floats(self, rows: range, columns: range) -> np.ndarray:
        left = self._left.slice_rows(rows.start, len(rows)).read() * np.float32(self._scale)
        right = self._right.slice_rows(columns.start, len(columns)).read()
        return self._base.read_floats(rows, columns) + left @ right.T


def _get_lora_scale(settings: Settings, module: str, rank: int) -> float:
    patterns = settings.get_section("alpha_pattern")
    try:
        hit = next((key for key in patterns.values if re.match(rf"(.*\.)?({key})$", module)), None)
    except re.error as error:
        raise CheckpointError(f"{settings.origin}: alpha_pattern is invalid: {error}") from error
    alpha = patterns.get_float(hit) if hit else settings.get_float("lora_alpha", 8)
    return alpha / (rank**0.5 if settings.get_bool("use_rslora", False) else rank)


def merge_adapter(checkpoint: Checkpoint, directory: Path) -> str:
    """Apply the adapter in `directory` to the tensors of `checkpoint`, and return its key."""
    settings = Settings(read_json(directory / ADAPTER), str(directory / ADAPTER))
    settings.require_value("peft_type", "LORA")
    for name in _UNSUPPORTED:
        if settings.values.get(name):
            raise settings.make_unsupported_error(name)
    if str(settings.values.get("init_lora_weights")).startswith(_INITS_THAT_MODIFY_BASE):
        raise settings.make_unsupported_error("init_lora_weights")
    model, base = checkpoint.family.architecture, checkpoint.tensors.by_name
    if any(isinstance(mixer, DeltaNet) and mixer.cycled for mixer in model.distinct_mixers):
        raise CheckpointError(f"{checkpoint.path} reorders its heads; use the original for --lora")
    paths = [directory / name for name in ADAPTER_WEIGHTS]
    path = next(filter(Path.exists, paths), paths[0])

    replaced, factors = dict[str, LazyTensor](), dict[tuple[str, bool], dict[str, TensorView]]()
    for tensor in iter_tensors(WeightFile(path)):
        if match := _FACTOR.fullmatch(tensor.name):
            factors.setdefault((match[1], bool(match[2])), {})[match[3]] = tensor.as_view()
        else:
            replaced[tensor.name.replace(".base_layer.", ".")] = tensor

    def normalize(name: str) -> str | None:
        return tensor_index.normalize_name(checkpoint.family.normalize_tensor_name(name))

    changed = set(map(normalize, (*replaced, *(f"{name}.weight" for name, _ in factors))))
    if model.embedding.tied and changed & {*EMBEDDINGS, HEAD}:
        # An adapter modifies the two uses of a tied matrix independently.
        shared = next((base[n] for n in (*EMBEDDINGS, HEAD) if n in base), None)
        base |= dict.fromkeys((*EMBEDDINGS, HEAD), shared) if shared else {}
        checkpoint.family.untie_head()

    def get_target(name: str) -> str:
        if (normalized := normalize(name)) is None or normalized not in base:
            raise CheckpointError(f"{path} changes {name}, which the model lacks")
        return normalized

    base |= {get_target(name): replaced[name] for name in replaced if not get_submodel(name)}
    for (module, is_embedding), pair in factors.items():
        if get_submodel(module):
            continue
        if len(pair) != 2:
            raise CheckpointError(f"{path} has only one of the two factors for {module}")
        name, left, right = get_target(f"{module}.weight"), pair["B"], pair["A"]
        scale = _get_lora_scale(settings, module.removeprefix("base_model.model."), right.row_count)
        if is_embedding or name.startswith("h."):  # stored transposed, as are GPT-2's matrices
            left, right = right.transpose(), left.transpose()
        base[name] = LoraMergedTensor(base[name], left, right, scale)
    return compute_files_key([directory / ADAPTER], [path], None)
