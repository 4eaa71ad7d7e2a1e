"""Validated access to a GGUF file's keys, without their architecture's prefix."""

from typing import Any

import numpy as np

from flashstream.architecture.serialization import FULL_ATTENTION, SLIDING_ATTENTION
from flashstream.checkpoint.families.base import MAX_LAYERS
from flashstream.checkpoint.formats.tensors import LazyTensor
from flashstream.checkpoint.gguf.keys import TrackedKeys
from flashstream.checkpoint.settings import Settings
from flashstream.errors import CheckpointError

Config = dict[str, Any]  # with the keys of config.json


class Key:
    """The GGUF keys that several modules use."""

    KV_HEAD_COUNT, FFN_LENGTH = "attention.head_count_kv", "feed_forward_length"
    ROTARY_DIM, WINDOW = "rope.dimension_count", "attention.sliding_window"
    ROPE_BASE, SLIDING_ROPE_BASE = "rope.freq_base", "rope.freq_base_swa"
    ATTENTION_FACTOR = "rope.scaling.attn_factor"
    SCORING, GROUP_COUNT = "expert_gating_func", "expert_group_count"


class GgufHeader(Settings):
    values: TrackedKeys

    def __init__(self, keys: dict[str, Any], tensors: dict[str, LazyTensor], origin: str) -> None:
        prefix = f"{keys.get('general.architecture')}."
        super().__init__({name.removeprefix(prefix): value for name, value in keys.items()}, origin)
        self.values, self.tensors = TrackedKeys(self.values), tensors
        self.vocab_size = self.get_tensor("token_embd.weight").shape[0]
        self.block_count = self.get_int("block_count", maximum=MAX_LAYERS)
        mtp_count = self.get_int("nextn_predict_layers", minimum=0, maximum=self.block_count - 1)
        self.layer_count = self.block_count - mtp_count
        self.hidden_size = self.get_int("embedding_length")
        self.max_context = self.get_int("context_length")
        key = "attention.head_count"
        self.head_count = self._check_int(key, self.get_uniform_value(key))
        self.head_dim = self.get_int("attention.key_length", self.hidden_size // self.head_count)

    def _check_int(self, name: str, value: Any, minimum: int = 1) -> int:
        return Settings({name: value}, self.origin).get_int(name, minimum=minimum)

    def get_layer_values(self, name: str, default: Any = 0) -> list[Any]:
        """Return a value per layer, from a scalar or a list that may also cover the MTP blocks."""
        if not isinstance(values := self.get(name, default), list):
            return [values] * self.layer_count
        count = self.layer_count
        self._validate(len(values) >= count, name, values, f"a list of {count}, one for each layer")
        return values[:count]

    def get_layer_ints(self, name: str, default: int = 0) -> list[int]:
        values = self.get_layer_values(name, default)
        return [self._check_int(name, value, minimum=0) for value in values]

    def get_uniform_value(self, name: str) -> Any:
        """Return the one nonzero value that the layers have, or None if all have 0."""
        values = set(filter(None, self.get_layer_values(name)))
        self.reject_if(len(values) > 1, name)
        return values.pop() if values else None

    def get_tensor(self, name: str) -> LazyTensor:
        if name not in self.tensors:
            raise CheckpointError(f"{self.origin} lacks the tensor {name}, which this model needs")
        return self.tensors[name]

    def get_tensor_mask(self, name: str) -> list[bool]:
        """Return whether each layer has the tensor `name`."""
        return [f"blk.{index}.{name}" in self.tensors for index in range(self.layer_count)]

    def has_layer_tensor(self, *names: str) -> bool:
        return any(any(self.get_tensor_mask(name)) for name in names)

    def read_vector(self, name: str) -> np.ndarray:
        return self.get_tensor(name).as_view().read()[0]

    def get_sliding_mask(self, period: int) -> list[bool]:
        """Return whether each layer has a window. By default the last of each `period` has none."""
        if isinstance(self.get(key := f"{Key.WINDOW}_pattern"), list):
            return list(map(bool, self.get_layer_values(key)))
        period = self.get_int(key, period, minimum=0)
        return [not period or (index + 1) % period > 0 for index in range(self.layer_count)]

    def read_window_settings(self, period: int) -> Config:
        if not (window := self.get_int(Key.WINDOW, minimum=0)):
            return {}
        mask = self.get_sliding_mask(period)
        types = [SLIDING_ATTENTION if is_sliding else FULL_ATTENTION for is_sliding in mask]
        return {"sliding_window": window, "layer_types": types}
