"""The split patterns of the models' original tokenizers, and seeded text to compare them on."""

import functools
import json
import random
from importlib.resources import files
from unittest import mock

from tiktoken_ext import openai_public
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2 import tokenization_qwen2
from transformers.models.qwen3_5 import tokenization_qwen3_5

_WORDS = """
    नमस्ते हिन्दी தமிழ் বাংলা สวัสดี ภาษาไทย مَرْحَبًا שָׁלוֹם 中文 々〇 カタカナ かな 한국어 ㄅㄆ
    the The THE getUserName XMLHttpRequest ÉcoleÉté приветМир ΑθήναΣ İstanbul'da ǅa Հայ
    e\u0301 A\u030a \u0301 \u200c \u200d \u09df 😀 ❤\ufe0f \U00030000 ª ʰ
    's 'S 'll 'LL 'Ve 'd 't 're 'm '\u017f 7 42 123 1234 1234567 ٣٤ ४२ ½ ² 3.14 0x1F
    => // /* ); }); </div> a/b $x `y` _id #! ... \u2026 \u3002 \uff0c \u0964 \u201c | (
"""
_WHITESPACE = ["  ", "\t", "\n", "\n\n", "\r\n", ";\n//", " \n ", "\xa0", "\u2003", "\u3000"]
FRAGMENTS = _WORDS.split() + _WHITESPACE + [" "] * 24


def generate_texts(count, seed=0):
    generator = random.Random(seed)
    return ["".join(generator.choices(FRAGMENTS, k=40)) for _ in range(count)]


@functools.cache
def read_tekken():
    return json.loads((files("mistral_common") / "data/tekken_240718.json").read_bytes())


def get_o200k_pattern():
    with mock.patch.object(openai_public, "load_tiktoken_bpe"):  # which downloads the vocabulary
        return openai_public.o200k_base()["pat_str"]


@functools.cache
def get_original_patterns():
    """Map each pre-tokenizer to its patterns, from an installed library where one has them."""
    gpt2, o200k = openai_public.r50k_pat_str, get_o200k_pattern()
    llama3, qwen2 = TikTokenConverter().pattern, tokenization_qwen2.PRETOKENIZE_REGEX
    tekken = read_tekken()["config"]["pattern"]
    contractions = "(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
    right_aligned = r"|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}|"
    kimi = r"[\p{Han}]+|" + o200k.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace("n/]", "n]")
    bloom = " ?[^(\\s|[.,!?…\u3002\uff0c、।\u06d4،])]+"
    deepseek_cjk, kana_or_han = "[一-龥ࠀ-一가-퟿]+", "[一-龥\u3040-ゟ\u30a0-ヿ]+"
    patterns = {
        "default": [r"[\p{P}$+<=>^~|]+", gpt2, r"\p{N}+", "[0-9][0-9][0-9]"],
        "falcon": [r"[\p{P}!-/:-@\[-`{-~]+", gpt2, "[0-9][0-9][0-9]"],
        "gpt-2 phi-2 jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling olmo mpt "
        "modern-bert": [gpt2],
        "smollm refact starcoder codeshell exaone minerva-7b mellum2 command-r": [r"\p{N}", gpt2],
        "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano dbrx smaug-bpe "
        "chatglm-bpe glm4 glm5": [llama3],
        "minicpm5": [r"\p{N}{1,3}", llama3.replace("{1,3}", "+")],
        "qwen2 deepseek-r1-qwen f2llmv2 kormo megrez stablelm2 hunyuan solar-open grok-2 "
        "domyn-edge": [qwen2],
        "qwen35 qwen4": [tokenization_qwen3_5.PRETOKENIZE_REGEX],
        "seed-coder": [qwen2.replace(r"]+[\r\n]*", r"\r\n]+")],
        "ufakzeka": [qwen2.removeprefix(contractions)],
        "bilge": [llama3.removeprefix(contractions)],
        "gpt-4o llama4 inkling2 granite-embed-multi-97m kanana2 talkie minimax-m2": [o200k],
        "youtu": [
            "[가-힣ㄱ-ㆎ]+|[\uff01…“”\u2018\u2019—\uff1a\uff1b\uff0c、-〿\ufe30-\ufe4f]+|[ㄅ-ㄯ]+|"
            + kana_or_han,
            o200k.replace("{1,3}", ""),
        ],
        "tekken pixtral": [tekken],
        "tekken-num3": [tekken.replace(r"|\p{N}|", right_aligned)],
        "kimi-k2": [kimi],
        "poro-chat bloom gpt3-finnish": [bloom],
        "viking": [bloom, r"\p{N}"],
        "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", deepseek_cjk, r"\p{N}"],
        "deepseek-llm": [
            r"[\r\n]",
            "\\s?[A-Za-zµÀ-ÖØ-öø-ƺƼ-ƿǄ-ʓʕ-ʯΆΈ-Ίΐ-ϵϷ-ҁԱ-Ֆ]+",  # the ranges that FRAGMENTS covers
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            deepseek_cjk,
            r"\p{N}+",
        ],
        "deepseek-v3 hunyuan-dense joyai-llm hy_v4": [
            r"\p{N}{1,3}",
            kana_or_han,
            r"[[:punct:]&&[\x00-\x7f]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ],
    }
    return {name: value for names, value in patterns.items() for name in names.split()}
