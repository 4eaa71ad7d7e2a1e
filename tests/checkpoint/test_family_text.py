"""Tokenizers, end tokens and templates that some families' checkpoints define only in code."""

import base64
import json
import shutil

import pytest
import tiny
from tokenizers import Tokenizer
from tokenizers.models import BPE

import flashstream
from flashstream import CheckpointError
from flashstream.checkpoint.convert import convert
from flashstream.checkpoint.tokenizer.text_config import read_text_config
from flashstream.text.codec import TextCodec
from flashstream.text.pretokenizers import PRE_TOKENIZERS

WORDS = [b"bc", b"ab", b"aB", "中".encode(), " 中".encode(), b"xyz"]
TOKENS = [*(bytes([index]) for index in range(256)), *WORDS]
FIRST_SPECIAL = len(TOKENS)


@pytest.fixture
def kimi_directory(tmp_path):
    rows = [b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(TOKENS)]
    (tmp_path / "tiktoken.model").write_bytes(b"".join(rows))
    special_tokens = {0: "[BOS]", 1: "[EOS]", 4: "<|im_end|>"}
    settings = {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            FIRST_SPECIAL + index: {"content": special_tokens[index]} for index in special_tokens
        },
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    return tmp_path


def test_kimi_tokenizer_is_built_from_ranks(kimi_directory):
    tokenizer, text_config = read_text_config(kimi_directory, {})
    codec = TextCodec(tokenizer, text_config)
    *tokens, end_token = codec.encode("abc\naB 中xyz<|im_end|>", 99)
    expected = ["a", "bc", "\n", "a", "B", " ", "中", "xyz"]
    assert [TOKENS[token].decode() for token in tokens] == expected
    assert (end_token, text_config["end_tokens"]) == (FIRST_SPECIAL + 4, [FIRST_SPECIAL + 1])
    assert codec.decode([*tokens, end_token]) == "".join(expected)


@pytest.mark.parametrize(
    ("name", "content", "error"),
    [
        ("tiktoken.model", "!! 0", "cannot load the tokenizer"),
        ("tokenizer_config.json", "{}", "only Kimi's is built in"),
    ],
)
def test_unusable_tiktoken_file_is_rejected(kimi_directory, name, content, error):
    (kimi_directory / name).write_text(content)
    with pytest.raises(CheckpointError, match=error):
        read_text_config(kimi_directory, {})


@pytest.mark.parametrize("family", ["kimi_k2", "deepseek_v4"])
def test_end_of_turn_token_and_fallback_template_are_added(tmp_path, family):
    tokenizer, config = tiny.make_tokenizer(), {"model_type": family}
    tokenizer.chat_template = None
    tokenizer.add_tokens(["<|eom|>", "<|eot|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config))
    text_config = read_text_config(tmp_path, config)[1]
    assert text_config["end_tokens"] == tokenizer.convert_tokens_to_ids(["</s>", "<|eot|>"])
    assert bool(text_config["chat_template"]) == (family == "deepseek_v4")


def write_tokenizer(path, pre_tokenizer_name, tokens, merges):
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(BPE(vocabulary, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = PRE_TOKENIZERS[pre_tokenizer_name].build_pre_tokenizer()
    path.parent.mkdir(exist_ok=True)
    tokenizer.save(str(path))


def encode_with_store(directory, text):
    convert(str(directory), directory.with_name("store"), memory=1 << 30)
    with flashstream.load(directory.with_name("store")) as model:
        return model.text.encode(text, 99), model.info["text"]


@pytest.mark.parametrize(
    ("tokenizer_directory", "config_directory", "template_directory"),
    [
        ("tokenizer-compat", "tokenizer-compat", "."),
        ("tokenizer-compat", ".", "tokenizer-compat"),
        (".", ".", "."),
    ],
)
def test_qwen4_ignores_merges_in_each_layout(
    checkpoint, tmp_path, tokenizer_directory, config_directory, template_directory
):
    omitted = shutil.ignore_patterns("tokenizer*", "chat_template*")
    directory = shutil.copytree(checkpoint("qwen4"), tmp_path / "model", ignore=omitted)
    (directory / "tiktoken.model").write_text("YQ== 0\n")
    tokens = ["<|endoftext|>", "<|im_end|>", *"abc", "ab", "abc"]
    write_tokenizer(
        directory / tokenizer_directory / "tokenizer.json", "qwen4", tokens, [("a", "b")]
    )
    (directory / template_directory / "chat_template.jinja").write_text(tiny.TEMPLATE)
    if tokenizer_directory == ".":
        settings = {"tokenizer_class": "Qwen3_5Tokenizer"}
    else:
        settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    if config_directory != ".":
        settings = {"tokenizer_class": "TokenizersBackend"}
    settings["eos_token"] = "<|im_end|>"
    (directory / config_directory / "tokenizer_config.json").write_text(json.dumps(settings))

    token_ids, text_config = encode_with_store(directory, "abc<|im_end|>abb")
    assert [tokens[index] for index in token_ids] == ["abc", "<|im_end|>", "ab", "b"]
    assert text_config["chat_template"] == tiny.TEMPLATE
    assert text_config["special_tokens"]["eos_token"] == "<|im_end|>"


def test_tekken_vocabulary_with_llama3_pattern_is_corrected(checkpoint_copy):
    tokens = ["<unk>", "<s>", "</s>", "[INST]", *"aB", "aB"]
    write_tokenizer(checkpoint_copy / "tokenizer.json", "llama3", tokens, [("a", "B")])
    assert [tokens[index] for index in encode_with_store(checkpoint_copy, "aB")[0]] == ["a", "B"]
