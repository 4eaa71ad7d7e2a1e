"""The pre-tokenizers that a GGUF file can name in `tokenizer.ggml.pre`.

Each has the patterns of the model's own tokenizer. llama.cpp only approximates some of them.
"""

from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, pre_tokenizers


@dataclass(frozen=True)
class PreTokenizerSpec:
    patterns: tuple[str, ...]  # each splits the output of the previous one
    ignore_merges: bool = False  # a word that is in the vocabulary is one token
    # Defaults, for a file that lacks the key.
    add_bos_token: bool = False
    nfc: bool = False

    def build_pre_tokenizer(self) -> Any:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*splits, byte_level])


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS, _UP_TO_3_DIGITS, _3_DIGITS = r"\p{N}", r"\p{N}+", r"\p{N}{1,3}", "[0-9]{3}"
_RIGHT_ALIGNED_DIGITS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
_LINE_BREAK = r"[\r\n]"
_PUNCTUATION = r"\p{P}$+<=>^~|"
_BLOOM = r" ?[^\s()|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c]+"
_KANA_OR_HAN = r"[\u3040-\u30ff\u4e00-\u9fa5]+"
_YOUTU_CJK = (
    r"[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c"
    rf"\u3001-\u303f\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_KANA_OR_HAN}"
)

# DeepSeek's CJK class has every code point from Samaritan to the ideographs, and Hangul.
_DEEPSEEK_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
# Its cased letters exclude lowercase Armenian and Georgian, newer Latin, and mathematical ones.
_DEEPSEEK_LETTERS = (
    r"\s?[[\p{Lu}\p{Ll}\p{Lt}]&&[^\u0560-\u0588\u10c6-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f"
    r"\ua790-\uab6f\x{10570}-\x{105bf}\x{10d00}-\x{10dff}\x{16e40}-\x{1dfff}]]+"
)
_DEEPSEEK_SYMBOLS = r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK_V3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_WHITESPACE}"
)


def _build_pattern(
    words: str, digits: str, symbol_suffix: str = r"[\r\n]*", letters: str = r"\p{L}"
) -> str:
    return rf"{words}|{digits}| ?[^\s{letters}\p{{N}}]+{symbol_suffix}|{_WHITESPACE}"


def _build_cased_words(suffix: str = "", class_filter: str = "") -> str:
    """A lowercase letter followed by an uppercase one ends a word. Combining marks do not."""
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{class_filter}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{class_filter}]"
    return f"{_PREFIX}{upper}*{lower}+{suffix}|{_PREFIX}{upper}+{lower}*{suffix}"


_WORDS = rf"{_PREFIX}\p{{L}}+"
_ENGLISH_WORDS = f"{_CONTRACTION}|{_WORDS}"
_O200K_WORDS, _O200K_SUFFIX = _build_cased_words(f"{_CONTRACTION}?"), r"[\r\n/]*"
_KIMI_WORDS = r"\p{Han}+|" + _build_cased_words(f"{_CONTRACTION}?", r"&&\P{Han}")
_LLAMA3 = _build_pattern(_ENGLISH_WORDS, _UP_TO_3_DIGITS)
_QWEN2 = _build_pattern(_ENGLISH_WORDS, _DIGIT)
_QWEN35_WORDS = rf"{_CONTRACTION}|{_PREFIX}[\p{{L}}\p{{M}}]+"
_QWEN35 = _build_pattern(_QWEN35_WORDS, _DIGIT, letters=r"\p{L}\p{M}")
_TEKKEN = _build_pattern(_build_cased_words(), _DIGIT, _O200K_SUFFIX)
_TEKKEN_NUM3 = _build_pattern(_build_cased_words(), _RIGHT_ALIGNED_DIGITS, _O200K_SUFFIX)
_KIMI = _build_pattern(_KIMI_WORDS, _UP_TO_3_DIGITS)
_MINICPM5 = _build_pattern(_ENGLISH_WORDS, _DIGITS)
_YOUTU = _build_pattern(_O200K_WORDS, _DIGIT, _O200K_SUFFIX)
_O200K = _build_pattern(_O200K_WORDS, _UP_TO_3_DIGITS, _O200K_SUFFIX)

_SPECS_BY_NAMES = {
    "default": PreTokenizerSpec((f"[{_PUNCTUATION}]+", _GPT2, _DIGITS, _3_DIGITS)),
    "falcon": PreTokenizerSpec((f"[{_PUNCTUATION}`]+", _GPT2, _3_DIGITS)),
    "gpt-2 phi-2 jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling": PreTokenizerSpec(
        (_GPT2,)
    ),
    "olmo mpt modern-bert": PreTokenizerSpec((_GPT2,), nfc=True),
    "smollm refact starcoder codeshell exaone minerva-7b mellum2": PreTokenizerSpec(
        (_DIGIT, _GPT2)
    ),
    "command-r": PreTokenizerSpec((_DIGIT, _GPT2), nfc=True),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": PreTokenizerSpec(
        (_LLAMA3,), ignore_merges=True, add_bos_token=True
    ),
    "dbrx smaug-bpe": PreTokenizerSpec((_LLAMA3,)),
    "chatglm-bpe glm4 glm5": PreTokenizerSpec((_LLAMA3,), ignore_merges=True),
    "minicpm5": PreTokenizerSpec((_UP_TO_3_DIGITS, _MINICPM5), ignore_merges=True),
    "qwen2 deepseek-r1-qwen f2llmv2": PreTokenizerSpec((_QWEN2,), nfc=True),
    "kormo megrez stablelm2 hunyuan solar-open grok-2 domyn-edge": PreTokenizerSpec((_QWEN2,)),
    "qwen35": PreTokenizerSpec((_QWEN35,), nfc=True),
    "qwen4": PreTokenizerSpec((_QWEN35,), ignore_merges=True, nfc=True),
    "seed-coder": PreTokenizerSpec((_build_pattern(_ENGLISH_WORDS, _DIGIT, symbol_suffix=""),)),
    "ufakzeka": PreTokenizerSpec((_build_pattern(_WORDS, _DIGIT),)),
    "bilge": PreTokenizerSpec((_build_pattern(_WORDS, _UP_TO_3_DIGITS),)),
    "gpt-4o llama4 inkling2 granite-embed-multi-97m": PreTokenizerSpec(
        (_O200K,), ignore_merges=True
    ),
    "kanana2 talkie minimax-m2": PreTokenizerSpec((_O200K,)),
    "youtu": PreTokenizerSpec((_YOUTU_CJK, _YOUTU), ignore_merges=True),
    "tekken pixtral": PreTokenizerSpec((_TEKKEN,), ignore_merges=True, add_bos_token=True),
    "tekken-num3": PreTokenizerSpec((_TEKKEN_NUM3,), ignore_merges=True, add_bos_token=True),
    "kimi-k2": PreTokenizerSpec((_KIMI,), ignore_merges=True),
    "poro-chat bloom gpt3-finnish": PreTokenizerSpec((_BLOOM,)),
    "viking": PreTokenizerSpec((_BLOOM, _DIGIT)),
    "deepseek-coder": PreTokenizerSpec(
        (_LINE_BREAK, r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)
    ),
    "deepseek-llm": PreTokenizerSpec(
        (_LINE_BREAK, _DEEPSEEK_LETTERS, _DEEPSEEK_SYMBOLS, r"\s+$", _DEEPSEEK_CJK, _DIGITS)
    ),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizerSpec(
        (_UP_TO_3_DIGITS, _KANA_OR_HAN, _DEEPSEEK_V3)
    ),
}
PRE_TOKENIZERS = {name: spec for names, spec in _SPECS_BY_NAMES.items() for name in names.split()}
