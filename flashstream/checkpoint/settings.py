"""Validated access to config.json."""

import math
from collections.abc import Sequence
from typing import Any

from flashstream.errors import CheckpointError

MAX_SIZE = 1 << 24
PER_TENSOR_BLOCK = [1 << 40] * 2  # the FP8 block size that gives one scale per tensor
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Settings:
    """Validating getters for a JSON object, in which an absent or null key takes the default.

    Each getter raises a CheckpointError that names `origin`, the key and its value.
    """

    def __init__(self, values: dict[str, Any], origin: str = "config.json") -> None:
        self.values = {name: value for name, value in values.items() if value is not None}
        self.null_keys = values.keys() - self.values.keys()  # a few differ from absent keys
        self.origin = origin

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def get(self, name: str, default: Any = None) -> Any:
        return self.values.get(name, default)

    def override_keys(self, values: dict[str, Any]) -> "Settings":
        """Return a copy with `values` set, in which the null keys of this one are absent."""
        return Settings(self.values | values, self.origin)

    def make_unsupported_error(self, name: str, value: Any = None) -> CheckpointError:
        value = self.get(name) if value is None else value
        return CheckpointError(f"{self.origin}: {name} = {value!r:.200} is not supported")

    def reject_if(self, condition: object, name: str, value: Any = None) -> None:
        """Report the key `name` as unsupported if `condition` is true."""
        if condition:
            raise self.make_unsupported_error(name, value)

    def require_value(self, name: str, expected: Any) -> None:
        self.reject_if(self.get(name, expected) != expected, name)

    def _validate(self, is_valid: bool, name: str, value: Any, rule: str) -> Any:
        if not is_valid:
            raise CheckpointError(f"{self.origin}: {name} must be {rule}, not {value!r:.200}")
        return value

    def get_int(
        self, name: str, default: int = 0, minimum: int = 1, maximum: int = MAX_SIZE
    ) -> int:
        """Return an integer. The key is required if `default` is below `minimum`."""
        is_valid = type(value := self.get(name, default)) is int and minimum <= value <= maximum
        return self._validate(is_valid, name, value, f"an integer from {minimum} to {maximum:,}")

    def get_multiple(self, name: str, unit: int, maximum: int = MAX_SIZE, default: int = 0) -> int:
        value = self.get_int(name, default, maximum=maximum)
        return self._validate(value % unit == 0, name, value, f"a multiple of {unit}")

    def get_per_layer(
        self, name: str, default: list[Any], allowed: Sequence[Any] = ()
    ) -> list[Any]:
        """Return a list as long as `default`, whose elements are in `allowed` if that is given."""
        values = self.get(name, default)
        is_valid = isinstance(values, list) and len(values) == len(default)
        self._validate(is_valid, name, values, f"a list of {len(default)}, one for each layer")
        self.reject_if(allowed and any(value not in allowed for value in values), name, values)
        return values

    def map_list_values(self, name: str, replacements: dict[str, str]) -> "Settings":
        """Return a copy in which `replacements` are applied to the elements of the list `name`."""
        if not isinstance(values := self.get(name), list):
            return self
        values = [replacements.get(str(value), value) for value in values]
        return self.override_keys(dict.fromkeys(self.null_keys) | {name: values})

    def get_float(self, name: str, default: float | None = None) -> float:
        is_valid = type(value := self.get(name, default)) in (int, float) and 0 < value < 1e30
        return float(self._validate(is_valid, name, value, "a positive number"))

    def get_floats(self, name: str, count: int) -> list[float]:
        is_valid = isinstance(values := self.get(name), list) and len(values) == count
        self._validate(is_valid, name, values, f"a list of {count} numbers")
        return [Settings({name: value}, self.origin).get_float(name) for value in values]

    def get_ints(self, name: str) -> list[int]:
        values = self.get(name, [])
        is_valid = isinstance(values, list) and all(type(value) is int for value in values)
        return self._validate(is_valid, name, values, "a list of integers")

    def get_bool(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        return bool(self._validate(value in (True, False), name, value, "true or false"))

    def get_section(self, name: str) -> "Settings":
        values = self.get(name, {})
        self._validate(isinstance(values, dict), name, values, "an object")
        return Settings(values, self.origin)

    def get_activation(self, name: str, default: str) -> str:
        self.reject_if(str(value := self.get(name, default)) not in _ACTIVATIONS, name)
        return _ACTIVATIONS[value]


def _require_symmetric_int4(scheme: Settings) -> None:
    """Accept only Kimi K2.5's compressed-tensors scheme: INT4 weights, with no transforms."""
    for name in ("transform_config", "sparsity_config", "moe_sparsity_config"):
        scheme.require_value(name, {})
    groups = scheme.get_section("config_groups")
    for group in map(groups.get_section, groups.values):
        group.require_value("input_activations", None)
        group.require_value("output_activations", None)
        weights = group.get_section("weights")
        required = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
        for name, value in required.items():
            weights.require_value(name, value)
        weights.get_multiple("group_size", 32)


def read_quantization(values: dict[str, Any]) -> tuple[str | None, list[int]]:
    """Return the quantisation scheme of the config `values` or None, and the FP8 block size."""
    settings = Settings(values)
    settings.require_value("quantization", None)
    if "quantization_config" not in settings:
        settings = settings.get_section("text_config")
    scheme = settings.get_section("quantization_config")
    method = scheme.get("quant_method")
    if method == "compressed-tensors" and scheme.get("format") == "pack-quantized":
        _require_symmetric_int4(scheme)
        return "INT4", []
    if method == "fp8" and "weight_block_size" in scheme.null_keys:  # a scale for each tensor
        return "FP8", PER_TENSOR_BLOCK
    if method == "fp8" and "weight_block_size" in scheme:
        return "FP8", [math.ceil(size) for size in scheme.get_floats("weight_block_size", 2)]
    if scheme.values and method != "mxfp4":
        raise CheckpointError(
            f"config.json: the quantisation {method or scheme.values!r:.200} is not supported; "
            "use the original checkpoint, FP8, MXFP4, INT4 or a GGUF file"
        )
    return "MXFP4" if method else None, []
