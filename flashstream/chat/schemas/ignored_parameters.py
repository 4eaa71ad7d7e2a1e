"""Parameters that clients send and that have no effect, either always or at certain values."""

import json
from typing import Any

IgnoredParameters = dict[str, tuple[Any, ...]]  # for each name, the values that change no answer
ANY = ()

_LABELS = (
    *("user", "metadata", "safety_identifier", "request_id", "client_metadata"),
    *("access_programs", "request_country", "billing_policy", "diagnostics"),
)
# How a server stores, schedules or reports its work. llama.cpp and vLLM ignore `verbosity` too.
_HINTS = (
    *("store", "service_tier", "verbosity", "prediction", "priority", "keep_alive"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
    *("cache_prompt", "n_cache_reuse", "id_slot", "n_keep"),
    *("timings_per_token", "backend_sampling"),
)
# The settings of samplers that must be disabled.
_DISABLED_SAMPLER_SETTINGS = (
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
)

REQUEST: IgnoredParameters = {
    **dict.fromkeys(_LABELS + _HINTS + _DISABLED_SAMPLER_SETTINGS, ANY),
    # OpenAI's
    "best_of": (1,),
    "suffix": ("",),
    "modalities": (["text"],),
    # llama.cpp's
    "typical_p": (1,),
    "typ_p": (1,),
    "tfs_z": (1,),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "mirostat": (0,),
    "dynatemp_range": (0,),
    "xtc_probability": (0,),
    "dry_multiplier": (0,),
    "min_keep": (0, 1),
    "n_probs": (0,),
    "grammar": ("",),
    "lora": ([],),
    "reasoning_format": ("auto", "deepseek"),
    "parse_tool_calls": (True,),
    # vLLM's
    "min_tokens": (0,),
    "length_penalty": (1,),
    "use_beam_search": (False,),
    "stop_token_ids": ([],),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "include_reasoning": (True,),
}
RESPONSES_REQUEST: IgnoredParameters = {
    **dict.fromkeys(_LABELS + _HINTS, ANY),
    # Nothing is ever cut from a conversation, and no tool runs on the server.
    **dict.fromkeys(("truncation", "context_management", "max_tool_calls", "stream_options"), ANY),
    **dict.fromkeys(("image", "storage_routing", "background_options"), ANY),
    "background": (False,),
    "multi_agent": ({"enabled": False},),
    "top_logprobs": (0,),
}
MESSAGES_REQUEST: IgnoredParameters = {
    **dict.fromkeys((*_LABELS, *_HINTS, "context_management", "inference_geo", "speed"), ANY),
    # No request is declined for policy reasons, and none times out.
    **dict.fromkeys(("fallbacks", "fallback_credit_token", "server_timeout_minutes"), ANY),
    "resumption": ({"type": "disabled"}, {"type": "enabled"}),  # no token is ever issued
    "mcp_servers": ([],),
}
OUTPUT_CONFIG: IgnoredParameters = {"task_budget": ANY}  # advice to the model, and not a limit
STREAM_OPTIONS: IgnoredParameters = {"include_obfuscation": ANY, "continuous_usage_stats": (False,)}
TOOL: IgnoredParameters = {"cache_control": ANY}
# If true, these request a continuation of the last message.
MESSAGE: IgnoredParameters = {"prefix": (False,), "partial": (False,)}


def remove_ignored(ignored: IgnoredParameters, fields: dict[str, Any]) -> dict[str, Any]:
    """Drop the `fields` that are null or `ignored`. Raise ValueError if one would have an
    effect.
    """
    remaining = {}
    for name, value in fields.items():
        if value is None:
            continue
        if name not in ignored:
            remaining[name] = value
        elif ignored[name] is not ANY and value not in ignored[name]:
            raise UnsupportedValueError(name, ignored[name])
    return remaining


class UnsupportedValueError(ValueError):
    def __init__(self, name: str, allowed: tuple[Any, ...]) -> None:
        super().__init__(f"{name} is supported only as {' or '.join(map(json.dumps, allowed))}")
        self.name = name
