"""Parse the sampling settings and constraints that a checkpoint recommends."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flashstream.errors import CheckpointError, FlashStreamError
from flashstream.sampling_settings import TRUNCATION_SETTINGS, SamplingParams

_TRANSFORMERS_TOP_K = 50  # transformers' default
_SAMPLING_SETTINGS = ("temperature", *TRUNCATION_SETTINGS)
_GGUF_SETTING_NAMES = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# Settings that the sampler does not implement, and the value that disables each.
_UNSUPPORTED_SETTINGS: dict[str, Any] = {
    "num_beams": 1,
    "top_h": None,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "dola_layers": None,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "watermarking_config": None,
    "stop_strings": [],
    "mirostat": 0,
    "xtc_probability": 0,
}


def _is_integer(value: Any) -> bool:
    return type(value) is int and abs(value) < 2**63


def _is_count(value: Any) -> bool:
    return _is_integer(value) and value >= 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and value < 1e30


def _is_list(value: Any, is_item: Callable[[Any], bool] = _is_count) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(map(is_item, value))


def _is_pair(value: Any, is_first: Callable[[Any], bool], minimum: float = -math.inf) -> bool:
    """Whether `value` is a list of an item that passes `is_first`, and a number."""
    is_pair = isinstance(value, list) and len(value) == 2
    return is_pair and is_first(value[0]) and _is_number(value[1]) and value[1] >= minimum


_CONSTRAINT_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(
        ("suppress_tokens", "begin_suppress_tokens"),
        (lambda value: _is_list(value, _is_integer), "a list of token ids"),
    ),
    **dict.fromkeys(
        ("no_repeat_ngram_size", "min_length", "min_new_tokens"),
        (_is_count, "an integer, 0 or more"),
    ),
    "bad_words_ids": (lambda value: _is_list(value, _is_list), "a list of lists of token ids"),
    "sequence_bias": (
        lambda value: _is_list(value, lambda item: _is_pair(item, _is_list)),
        "a list of [token ids, bias] pairs",
    ),
    "exponential_decay_length_penalty": (
        lambda value: _is_pair(value, _is_count, minimum=sys.float_info.min),
        "a [start index, positive factor] pair",
    ),
}


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: dict[str, float]
    constraints: dict[str, Any]  # fields of `Constraints`
    unused_settings: list[str]  # enabled, but not implemented

    def to_manifest(self) -> dict[str, Any]:
        """Return the stored form, for the manifest's `text` entry."""
        return dict(vars(self))


def _read_constraints(settings: dict[str, Any], location: str) -> dict[str, Any]:
    values = {
        name: settings[name] for name in _CONSTRAINT_RULES if settings.get(name) not in (None, [])
    }
    for name, value in values.items():
        is_valid, rule = _CONSTRAINT_RULES[name]
        if not is_valid(value):
            raise CheckpointError(f"{location}: {name} must be {rule}, not {value!r:.80}")
    return values


def _validate_defaults(
    sampling: dict[str, Any], settings: dict[str, Any], location: str
) -> GenerationDefaults:
    if type(top_k := sampling.get("top_k")) is int and top_k < 0:
        sampling["top_k"] = 0  # llama.cpp and vLLM disable it with a negative value
    try:
        SamplingParams(**sampling)
    except FlashStreamError as error:
        raise CheckpointError(f"{location}: {error}") from None
    unused = [
        name
        for name, disabled in _UNSUPPORTED_SETTINGS.items()
        if settings.get(name) not in (None, disabled)
    ]
    return GenerationDefaults(sampling, _read_constraints(settings, location), unused)


def parse_generation_config(config: dict[str, Any], location: str) -> GenerationDefaults:
    """As in transformers, the penalty and the constraints also apply to greedy decoding."""
    names, sampling = ["repetition_penalty"], {}
    if config.get("do_sample"):
        names += _SAMPLING_SETTINGS
        sampling = {"temperature": 1.0, "top_k": _TRANSFORMERS_TOP_K}
    sampling |= {name: config[name] for name in names if config.get(name) is not None}
    return _validate_defaults(sampling, config, location)


def parse_gguf_defaults(header: dict[str, Any], location: str) -> GenerationDefaults:
    prefix = "general.sampling."
    settings = {
        # GGUF stores 0.6 as the float32 0.60000002.
        name.removeprefix(prefix): float(f"{value:.7g}") if type(value) is float else value
        for name, value in header.items()
        if name.startswith(prefix)
    }
    settings["suppress_tokens"] = header.get("tokenizer.ggml.suppress_tokens")
    if settings.get("penalty_last_n") == 0:  # a window of no tokens turns the penalty off
        settings.pop("penalty_repeat", None)
    sampling = {name: settings[key] for key, name in _GGUF_SETTING_NAMES.items() if key in settings}
    implied = {"temperature": 1.0} if sampling.keys() & _SAMPLING_SETTINGS else {}
    return _validate_defaults(implied | sampling, settings, location)
