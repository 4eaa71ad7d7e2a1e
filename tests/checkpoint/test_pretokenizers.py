"""Compare GGUF tokenizers with the original patterns, run by `regex` and by tiktoken."""

import base64
import json
import unicodedata
from pathlib import Path

import pytest
import regex
import tiktoken
from original_patterns import generate_texts, get_original_patterns, read_tekken
from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers
from transformers import CohereTokenizer, GPTNeoXTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from flashstream.checkpoint.gguf.vocabulary import read_vocabulary
from flashstream.checkpoint.tokenizer.bpe import derive_merges
from flashstream.text.codec import TextCodec
from flashstream.text.outdated_tokenizers import correct_tokenizer
from flashstream.text.pretokenizers import PRE_TOKENIZERS

TEXTS = generate_texts(60)
UNMERGEABLE_WORD = " zqxjkvw"
# The patterns in released stores, by converter revision and pre-tokenizer.
RELEASED_PATTERNS = json.loads(Path(__file__).with_name("released_patterns.json").read_text())


def read_tokenizer(name, tokens=("a",), merges=(), **keys):
    keys |= {"model": "gpt2", "pre": name, "tokens": list(tokens), "merges": list(merges)}
    return read_vocabulary({f"tokenizer.ggml.{key}": keys[key] for key in keys}, "m.gguf")


def split_with_regex(patterns, text):
    words = [text]
    for pattern in patterns:
        splitter = regex.compile(f"({pattern})", regex.V1)
        words = [part for word in words for part in splitter.split(word) if part]
    return words


def assert_original_splits(tokenizer, name):
    for text in TEXTS:
        words = tokenizer.pre_tokenizer.pre_tokenize_str(text)
        actual = [decoders.ByteLevel().decode([word]) for word, _ in words]
        assert actual == split_with_regex(get_original_patterns()[name], text)


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_splits_equal_the_original_patterns(name):
    assert_original_splits(Tokenizer.from_buffer(read_tokenizer(name)[0]), name)


@pytest.fixture(scope="module")
def tekken_vocabulary():
    """Mistral's most frequent tokens, and one that no merge produces: ranks, tokens and merges."""
    entries = [base64.b64decode(entry["token_bytes"]) for entry in read_tekken()["vocab"][:12_000]]
    ranks = {entry: rank for rank, entry in enumerate([*entries, UNMERGEABLE_WORD.encode()])}
    alphabet = bytes_to_unicode()
    tokens = {"".join(map(alphabet.get, entry)): rank for entry, rank in ranks.items()}
    return ranks, tokens, list(map(" ".join, derive_merges(range(0, -len(tokens), -1), tokens)))


@pytest.mark.parametrize(
    "name", ["gpt-4o", "llama4", "tekken", "pixtral", "tekken-num3", "kimi-k2", "qwen4", "llama3"]
)
def test_tokens_match_tiktoken(tekken_vocabulary, name):
    ranks, tokens, merges = tekken_vocabulary
    (pattern,) = get_original_patterns()[name]
    expected = tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    actual = TextCodec(*read_tokenizer(name, tokens, merges))
    for text in (*TEXTS, UNMERGEABLE_WORD, " ".join(generate_texts(100, seed=1))):
        normalized_text = unicodedata.normalize("NFC", text) if name == "qwen4" else text
        assert actual.encode(text, 99_999) == expected.encode(normalized_text)


@pytest.mark.parametrize(
    ("name", "original_class"),
    [
        ("qwen2", Qwen2Tokenizer),
        ("qwen35", Qwen3_5Tokenizer),
        ("olmo", GPTNeoXTokenizer),
        ("command-r", CohereTokenizer),
    ],
)
def test_tokens_match_transformers_class(tekken_vocabulary, name, original_class):
    _, tokens, merges = tekken_vocabulary
    expected = original_class(vocab=dict(tokens), merges=[tuple(pair.split()) for pair in merges])
    actual = TextCodec(*read_tokenizer(name, tokens, merges))
    for text in (*TEXTS, UNMERGEABLE_WORD):
        assert actual.encode(text, 9999) == expected.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        ("llama3", {}, "E\u0301"),
        ("llama3", {"normalizer.nfc": True}, "É"),
        ("llama3", {"normalizer.lowercase": True, "normalizer.strip_accents": True}, "e"),
        ("qwen2", {"normalizer.nfc": False}, "E\u0301"),
    ],
)
def test_normalizer_keys_override_the_defaults(name, keys, expected):
    codec = TextCodec(*read_tokenizer(name, pre_tokenizers.ByteLevel.alphabet(), **keys))
    assert codec.decode(codec.encode("E\u0301", 9)) == expected


def build_released_tokenizer(revision, name):
    tokens = ["<unk>", "<s>", "</s>", "[INST]"] if name in ("tekken", "pixtral") else ["a"]
    tokenizer = Tokenizer.from_buffer(read_tokenizer("gpt-2", tokens)[0])
    patterns = RELEASED_PATTERNS[revision][name]
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, tokenizer.pre_tokenizer[1]])
    return tokenizer


@pytest.mark.parametrize(
    ("revision", "name"),
    [(revision, name) for revision, names in RELEASED_PATTERNS.items() for name in names],
)
def test_outdated_tokenizer_is_corrected(revision, name):
    tokenizer = build_released_tokenizer(revision, name)
    correct_tokenizer(tokenizer, {"qwen2": "qwen3_moe", "olmo": "olmoe"}.get(name, "llama"))
    assert_original_splits(tokenizer, name)
    assert (tokenizer.normalizer.normalize_str("e\u0301") == "é") == PRE_TOKENIZERS[name].nfc


@pytest.mark.parametrize("model_type", ["qwen3", "olmoe"])
def test_current_tokenizer_is_unchanged(model_type):
    for name in PRE_TOKENIZERS:
        tokenizer = Tokenizer.from_buffer(read_tokenizer(name, **{"normalizer.nfc": False})[0])
        expected = tokenizer.to_str()
        correct_tokenizer(tokenizer, model_type)
        assert tokenizer.to_str() == expected
