"""Correct, in memory, a stored tokenizer that differs from the model's own.

Stores that earlier releases converted from GGUF have llama.cpp's approximate patterns, and no NFC.
They do not record the pre-tokenizer's name, so it is inferred from fragments of those patterns.
"""

import json

from tokenizers import Tokenizer, normalizers

from flashstream.text.pretokenizers import PRE_TOKENIZERS

# Rows of (fragment, prefix of the model type, pre-tokenizer). The first row that matches applies.
_OUTDATED_PATTERNS = (
    (r"&&[^A-Z]]+(?:'", "", "gpt-4o"),
    (r"&&[^A-Z]]+|", "", "tekken"),
    (r"\uf900-\ufaff\x{20000}", "", "kimi-k2"),
    (r"\u3001\u3002]+|\s+\z", "", "deepseek-llm"),
    (r"\ud7ff]&&\S]", "", "deepseek-coder"),
    (r"[lL][lL]))|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+", "", "qwen35"),
    (r"[\p{L}\p{M}]+|\p{N}{1,1}|", "", "qwen35"),
    # Tokenizers without NFC have these patterns too.
    (r"[\p{L}]+|\p{N}|", "qwen", "qwen2"),
    (r"[\p{L}]+|\p{N}{1,1}|", "qwen", "qwen2"),
    (r"'(?:[stmd]|[rv]e|ll)", "olmoe", "olmo"),
)
_TEKKEN_INST_ID = 3


def _get_patterns(tokenizer: Tokenizer) -> str:
    """Return the regular expressions of the pre-tokenizer's steps, joined by `|`."""
    state = json.loads(tokenizer.pre_tokenizer.__getstate__()) if tokenizer.pre_tokenizer else {}
    steps = state.get("pretokenizers", [])
    return "|".join(step.get("pattern", {}).get("Regex", "") for step in steps)


def _find_replacement(tokenizer: Tokenizer, model_type: str) -> str | None:
    patterns = _get_patterns(tokenizer)
    # Llama 3's pattern was also published in some of Mistral's tokenizer.json files, by mistake.
    has_llama3_pattern = r"\p{L}+|\p{N}{1,3}|" in patterns.replace(r"[\p{L}]", r"\p{L}")
    if has_llama3_pattern and tokenizer.token_to_id("[INST]") == _TEKKEN_INST_ID:
        return "tekken"
    for fragment, model_type_prefix, name in _OUTDATED_PATTERNS:
        if fragment in patterns and model_type.startswith(model_type_prefix):
            return name
    return None


def correct_tokenizer(tokenizer: Tokenizer, model_type: str) -> None:
    if name := _find_replacement(tokenizer, model_type):
        spec = PRE_TOKENIZERS[name]
        tokenizer.pre_tokenizer = spec.build_pre_tokenizer()
        tokenizer.model.ignore_merges = spec.ignore_merges
        if spec.nfc:
            tokenizer.normalizer = normalizers.NFC()
