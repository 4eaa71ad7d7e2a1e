"""Compare a checkpoint directory's tokenizer and generation defaults with transformers'."""

import base64
import io
import json
import subprocess
import sys

import pytest
import sentencepiece
import tiny
from transformers import AutoTokenizer

from flashstream import CheckpointError
from flashstream.checkpoint.tokenizer.text_config import read_text_config
from flashstream.text.codec import TextCodec

CHAT = [
    {"role": "user", "content": " the  fox's e\u0301 12345 <tool>\n dog"},
    {"role": "assistant", "content": "the lazy dog"},
    {"role": "user", "content": "and then?"},
]
TEXTS = ["the fox", " a <tool>  b</s>the <s> dog\n", CHAT[0]["content"]]
TOOL = {"content": "<tool>", "lstrip": True, "rstrip": True, "normalized": False, "special": False}


def update_json(path, **changes):
    settings = json.loads(path.read_text("utf-8")) if path.exists() else {}
    path.write_text(json.dumps({**settings, **changes}))


def read_config(directory):
    return read_text_config(directory, json.loads((directory / "config.json").read_text()))


def assert_same_tokens(directory, texts=TEXTS):
    codec, reference = TextCodec(*read_config(directory)), AutoTokenizer.from_pretrained(directory)
    for text in texts:
        assert codec.encode(text, 999) == reference.encode(text)
    rendered = reference.apply_chat_template(CHAT, add_generation_prompt=True)
    assert codec.encode_chat(CHAT, 999) == rendered["input_ids"]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("tokenizer_config.json", {"added_tokens_decoder": {"307": TOOL}}),
        ("tokenizer_config.json", {"additional_special_tokens": ["<tool>"]}),
        ("tokenizer_config.json", {"split_special_tokens": True}),
        ("tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer"}),
        ("tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        ("special_tokens_map.json", {"eos_token": "<tool>"}),
        ("added_tokens.json", {"<tool>": 307}),
        ("config.json", {"model_type": "qwen2"}),
    ],
)
def test_tokenizer_files_are_combined(checkpoint_copy, name, changes):
    original = TextCodec(*read_config(checkpoint_copy))
    update_json(checkpoint_copy / name, **changes)
    assert_same_tokens(checkpoint_copy)
    modified = TextCodec(*read_config(checkpoint_copy))
    assert any(original.encode(text, 999) != modified.encode(text, 999) for text in TEXTS)


def test_string_merges_are_parsed_and_validated(checkpoint_copy):
    path = checkpoint_copy / "tokenizer.json"
    model = json.loads(path.read_text("utf-8"))["model"]
    update_json(path, model={**model, "merges": [" ".join(merge) for merge in model["merges"]]})
    assert_same_tokens(checkpoint_copy)
    update_json(path, model={**model, "merges": [*model["merges"], ["the", "missing"]]})
    with pytest.raises(CheckpointError, match=r"tokenizer\.json.*missing"):
        read_config(checkpoint_copy)


@pytest.mark.parametrize("settings", [{"legacy": True}, {}, {"add_prefix_space": False}])
def test_sentencepiece_model_matches_transformers(checkpoint_copy, settings):
    with open(tiny.__file__) as file:
        lines = [line for line in file.read().splitlines() if "s>" not in line]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=(trained := io.BytesIO()),
        vocab_size=500,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )
    (checkpoint_copy / "tokenizer.model").write_bytes(trained.getvalue())
    (checkpoint_copy / "tokenizer.json").unlink()
    path = checkpoint_copy / "tokenizer_config.json"
    update_json(path, tokenizer_class="LlamaTokenizer", add_bos_token=True, **settings)
    assert_same_tokens(checkpoint_copy)


def test_tekken_file_matches_transformers(checkpoint_copy):
    for path in (*checkpoint_copy.glob("tokenizer*"), checkpoint_copy / "chat_template.jinja"):
        path.unlink()
    tokens = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the", b"og", b"dog"]
    update_json(checkpoint_copy / "config.json", model_type="mistral")
    update_json(
        checkpoint_copy / "tekken.json",
        config={
            "pattern": r" ?\p{L}+|\s|\S",
            "num_vocab_tokens": len(tokens),
            "default_vocab_size": len(tokens) + 30,
            "default_num_special_tokens": 30,
            "version": "v3",
        },
        vocab=[
            {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
            for rank, token in enumerate(tokens)
        ],
    )
    assert_same_tokens(checkpoint_copy, TEXTS[::2])


def test_subprocess_build_matches_and_keeps_torch_unimported(checkpoint_copy):
    update_json(checkpoint_copy / "added_tokens.json", **{"<tool>": 307})
    script = """if True:
        import json, pathlib, sys
        from flashstream.checkpoint.tokenizer.text_config import read_text_config
        tokenizer, setup = read_text_config(pathlib.Path(sys.argv[1]), {})
        heavy = sorted({"torch", "transformers"} & {*sys.modules})
        print(json.dumps([tokenizer.decode(), setup, heavy]))
    """
    result = subprocess.run([sys.executable, "-c", script, checkpoint_copy], capture_output=True)
    tokenizer, text_config = read_text_config(checkpoint_copy, {})
    assert json.loads(result.stdout) == [tokenizer.decode(), text_config, []]


def test_custom_tokenizer_code_is_never_run(checkpoint_copy, tmp_path):
    (checkpoint_copy / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"AutoTokenizer": ["own.OwnTokenizer", None]}
    update_json(
        checkpoint_copy / "tokenizer_config.json", auto_map=code, tokenizer_class="OwnTokenizer"
    )
    with pytest.raises(CheckpointError, match=r"auto_map.*never run"):
        read_config(checkpoint_copy)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_in_json", [False, True])
def test_named_templates_are_stored(checkpoint_copy, is_in_json):
    if is_in_json:
        (checkpoint_copy / "chat_template.jinja").unlink()
        named = {"tool_use": "with tools", "default": tiny.TEMPLATE}
        templates = [{"name": name, "template": text} for name, text in named.items()]
        update_json(checkpoint_copy / "tokenizer_config.json", chat_template=templates)
    else:
        (checkpoint_copy / "additional_chat_templates").mkdir()
        (checkpoint_copy / "additional_chat_templates/tool_use.jinja").write_text("with tools")
    text_config = read_config(checkpoint_copy)[1]
    stored = {"default": text_config["chat_template"], **text_config["chat_templates"]}
    assert stored == AutoTokenizer.from_pretrained(checkpoint_copy).chat_template
    assert stored["tool_use"] == "with tools"


@pytest.mark.parametrize(
    ("settings", "sampling"),
    [
        ({"temperature": 0.6, "repetition_penalty": 1.2}, {"repetition_penalty": 1.2}),
        ({"do_sample": True, "top_p": 0.9}, {"temperature": 1.0, "top_k": 50, "top_p": 0.9}),
        ({"do_sample": True, "top_k": -1, "temperature": 0.6}, {"temperature": 0.6, "top_k": 0}),
    ],
)
def test_sampling_defaults_match_transformers(checkpoint_copy, settings, sampling):
    update_json(
        checkpoint_copy / "generation_config.json", num_beams=1, guidance_scale=2, **settings
    )
    text_config = read_config(checkpoint_copy)[1]
    assert (text_config["sampling"], text_config["unused_settings"]) == (
        sampling,
        ["guidance_scale"],
    )


@pytest.mark.parametrize(
    "invalid",
    [
        {"top_p": 2},
        {"temperature": "hot"},
        {"top_k": 0.5},
        {"suppress_tokens": ["<pad>"]},
        {"bad_words_ids": [[]]},
        {"sequence_bias": [[5, 1.0]]},
        {"min_length": -1},
        {"exponential_decay_length_penalty": [3, 0]},
    ],
)
def test_invalid_sampling_defaults_are_rejected(checkpoint_copy, invalid):
    update_json(checkpoint_copy / "generation_config.json", do_sample=True, **invalid)
    with pytest.raises(CheckpointError, match=rf"generation_config\.json: {next(iter(invalid))}"):
        read_config(checkpoint_copy)


def test_stored_keys_are_stable(checkpoint_copy):
    assert read_config(checkpoint_copy)[1].keys() == {
        *("chat_template", "chat_templates", "special_tokens", "split_special_tokens"),
        *("end_tokens", "sampling", "constraints", "unused_settings"),
    }
