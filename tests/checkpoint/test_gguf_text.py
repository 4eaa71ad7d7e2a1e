"""A GGUF's tokens: from llama.cpp's converter, and from headers with faults or defaults."""

import json

import gguf_files
import pytest
import tiny
from gguf import TokenType
from original_patterns import generate_texts
from tokenizers import normalizers, pre_tokenizers

from flashstream import CheckpointError
from flashstream.checkpoint.gguf.vocabulary import read_vocabulary
from flashstream.checkpoint.resolve import open_checkpoint
from flashstream.text.codec import TextCodec

HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATE = "{% for m in messages %}<|user|>\n{{ m.content }}<|end|>\n{% endfor %}<|assistant|>\n"


def read_tokens(tokens, general=(), **settings):
    header = {"tokens": list(tokens), "token_type": list(tokens.values()), **settings}
    header = {f"tokenizer.ggml.{name}": value for name, value in header.items()}
    return read_vocabulary({**header, **dict(general)}, "m.gguf")


def read_sentencepiece(name="Llama", extra_tokens=(), **settings):
    tokens = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    tokens |= {f"<0x{n:02X}>": TokenType.BYTE for n in range(256)}
    words = [*"▁Helo", "▁H", "▁He", "▁Hel", "▁Hell", "▁Hello", "▁▁", "▁▁▁", "▁▁▁▁", *extra_tokens]
    tokens |= dict.fromkeys(words, TokenType.NORMAL)
    tokens |= dict.fromkeys(("<|user|>", "<|assistant|>", "<|endoftext|>"), TokenType.CONTROL)
    tokens["<|end|>"] = TokenType.NORMAL  # as a faulty conversion leaves it
    general = {"general.name": name, "tokenizer.chat_template": TEMPLATE}
    return read_tokens(tokens, general, model="llama", **settings)


def get_token_texts(text, ids):
    return [text.tokenizer.id_to_token(token) for token in ids]


def test_phi3_added_tokens_strip_ascii_spaces():
    text = TextCodec(*read_sentencepiece("Phi-3.5-mini", add_bos_token=False))
    chat = get_token_texts(text, text.encode_chat(HELLO, 99))
    assert chat == ["<|user|>", "▁Hello", "<|end|>", "<|assistant|>"]
    assert get_token_texts(text, text.encode("<|user|> \xa0", 99))[1:] == ["▁", "<0xC2>", "<0xA0>"]
    assert get_token_texts(text, text.encode("<|endoftext|>\n", 99))[1:] == ["▁", "<0x0A>"]
    assert len(TextCodec(*read_sentencepiece(add_bos_token=False)).encode_chat(HELLO, 99)) >= 8


def test_chat_gets_bos_token_that_template_omits():
    text = TextCodec(*read_sentencepiece())
    assert get_token_texts(text, text.encode_chat(HELLO, 99))[:2] == ["<s>", "<|user|>"]


def test_start_and_end_tokens_have_defaults():
    text = TextCodec(*read_sentencepiece(add_eos_token=True, bos_token_id=2**32 - 1))
    assert get_token_texts(text, text.encode("Hello", 99)) == ["<s>", "▁Hello", "</s>"]


def test_run_of_spaces_merges_from_its_start():
    text = TextCodec(*read_sentencepiece(add_bos_token=False))
    assert get_token_texts(text, text.encode(" " * 6, 99)) == ["▁▁▁▁", "▁▁▁"]


@pytest.mark.parametrize(
    ("extra_tokens", "end_tokens"),
    [
        (["<|im_end|>", "<|file_sep|>"], {"<|end|>", "<|im_end|>", "<|file_sep|>"}),
        (["<|return|>", "<|call|>"], {"<|return|>", "<|call|>"}),
    ],
)
def test_end_tokens_are_recognised_by_text(extra_tokens, end_tokens):
    tokenizer, setup = read_sentencepiece(extra_tokens=extra_tokens)
    text = TextCodec(tokenizer, setup)
    assert set(get_token_texts(text, setup["end_tokens"])) == {"</s>", "<|endoftext|>", *end_tokens}
    assert get_token_texts(text, text.encode("".join(extra_tokens), 99)) == ["<s>", *extra_tokens]


@pytest.mark.parametrize(
    ("prepend_scheme", "expected"),
    [("first", "▁H <|user|> H"), ("always", "▁H <|user|> ▁H"), ("never", "H <|user|> H")],
)
def test_prepend_scheme_decides_which_segments_get_a_space(prepend_scheme, expected):
    text = TextCodec(
        *read_sentencepiece(add_bos_token=False, **{"metaspace.prepend_scheme": prepend_scheme})
    )
    assert get_token_texts(text, text.encode("H<|user|>H", 99)) == expected.split()


def test_unknown_pre_tokenizer_is_rejected_by_name():
    with pytest.raises(CheckpointError, match="'newer' is not supported"):
        read_tokens({"a": TokenType.NORMAL}, model="gpt2", merges=[], pre="newer")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Return a checkpoint's tokenizer, and the tokenizer and setup of its GGUF file."""
    directory, tokenizer = tmp_path_factory.mktemp("text"), tiny.make_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    tokenizer.chat_template = {"default": tiny.TEMPLATE, "tool_use": "with tools"}
    tiny.make_model("llama").save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    settings = {"temperature": 0.6, "top_k": 20, "penalty_repeat": 1.5, "mirostat": 2}
    (directory / "generation_config.json").write_text(json.dumps(settings))
    path = gguf_files.run_converter(directory, directory / "m.gguf")
    return tokenizer, *open_checkpoint(str(path)).read_text_setup()


def test_tokens_match_checkpoint_tokenizer(converted):
    expected, actual = converted[0], TextCodec(*converted[1:])
    for text in generate_texts(30):
        assert actual.encode(text, 9999) == expected.encode(text)
    rendered = expected.apply_chat_template(HELLO, add_generation_prompt=True)
    assert actual.encode_chat(HELLO, 99) == rendered["input_ids"]


def test_sampling_defaults_and_named_templates_are_read(converted):
    setup = converted[2]
    assert setup["sampling"] == {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.5}
    assert setup["unused_settings"] == ["mirostat"]
    assert setup["chat_template"] == tiny.TEMPLATE
    assert setup["chat_templates"] == {"tool_use": "with tools"}


def test_added_token_decodes_as_text_not_bytes():
    tokens = dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()), TokenType.NORMAL)
    tokens["ü"] = TokenType.USER_DEFINED
    text = TextCodec(*read_tokens(tokens, model="gpt2", merges=[], pre="deepseek-coder"))
    assert text.decode(text.encode("für é", 99)) == "für é"
