import json
import os
import struct

import numpy as np
import pytest
import tiny
from gguf_files import measure_store_kl, write_gguf

from flashstream import CheckpointError
from flashstream.architecture.serialization import serialize_architecture
from flashstream.checkpoint.convert import convert
from flashstream.checkpoint.families import create_family
from flashstream.checkpoint.formats.tensors import LazyTensor
from flashstream.checkpoint.gguf.config import build_config
from flashstream.checkpoint.gguf.vocabulary import read_vocabulary
from flashstream.text.codec import TextCodec


@pytest.mark.parametrize(
    ("name", "kind"), [("llama", "F16"), ("llama", "BF16"), ("mixtral", "F32")]
)
def test_floats_match_transformers(tmp_path, name, kind):
    changes = {"attention_bias": True} if name == "llama" else {"sliding_window": None}
    model = tiny.make_model(name, **changes)
    source = write_gguf(model, tmp_path / "my modèle.gguf", lambda name: kind)
    assert measure_store_kl(model, source, tmp_path / "store", "none") < 2e-5


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("header", "rope"),
    [
        ({"rope.scale_linear": 3.0}, {"rope_type": "linear", "factor": 3.0}),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 3.0}, {"rope_type": "default"}),
        (
            {
                "rope.scaling.type": "yarn",
                "rope.scaling.factor": 4.0,
                "rope.scaling.attn_factor": 1.5,
            },
            {**_YARN, "attention_factor": 1.5 * (1 + 0.1 * float(np.log(4)))},
        ),
    ],
)
def test_rope_keys_match_transformers(tmp_path, header, rope):
    model = tiny.make_model("llama", rope_parameters=rope)
    source = write_gguf(model, tmp_path / "m.gguf", header=header)
    assert measure_store_kl(model, source, tmp_path / "store", "none") < 2e-5


def test_linear_scaling_applies_on_top_of_a_tensor_of_frequencies(tmp_path):
    model = tiny.make_model("llama", rope_parameters={"rope_type": "linear", "factor": 6.0})
    extra, header = [("rope_freqs.weight", [2] * 6)], {"rope.scaling.factor": 3.0}
    source = write_gguf(model, tmp_path / "m.gguf", extra_tensors=extra, header=header)
    assert measure_store_kl(model, source, tmp_path / "store", "none") < 2e-5


@pytest.mark.parametrize("name", ["blk.0.post_attention_norm.weight", "blk.3.ffn_norm.weight"])
def test_unused_tensor_is_rejected(tmp_path, name):
    source = write_gguf(
        tiny.make_model("llama"), tmp_path / "m.gguf", extra_tensors=[(name, [1] * 72)]
    )
    with pytest.raises(CheckpointError, match=name):
        convert(str(source), tmp_path / "store")


@pytest.mark.parametrize(
    ("kind", "keys", "expected"),
    [
        ("granite", {"logit_scale": 4.0}, {"attention_scale": 0.25, "logit_scale": 0.25}),
        ("gemma3", {}, {"windows": [0] * 3, "rope": {"rope_type": "default", "rope_theta": 1e4}}),
        ("gemma3", {"attention.sliding_window": 9}, {"windows": [9] * 3}),
        (
            "gemma3",
            {
                "attention.sliding_window": 9,
                "attention.sliding_window_pattern": [False, True, False],
            },
            {"windows": [0, 9, 0]},
        ),
        (
            "gpt-oss",
            {"attention.sliding_window": 9, "attention.sliding_window_pattern": 3},
            {"windows": [9, 9, 0]},
        ),
        (
            "phi3",
            {"attention.sliding_window": 0, "rope.dimension_count": 12},
            {"windows": [0] * 3, "rotated": 12},
        ),
        ("olmoe", {"attention.sliding_window": 9}, {"windows": [0] * 3}),
    ],
)
def test_keys_and_defaults_match_llama_cpp(tmp_path, kind, keys, expected):
    keys = keys | {"block_count": 3, "context_length": 256, "embedding_length": 64}
    keys |= {"attention.head_count": 4, "attention.layer_norm_rms_epsilon": 1e-5}
    header = {"general.architecture": kind} | {f"{kind}.{k}": v for k, v in keys.items()}
    tensors = {"token_embd.weight": LazyTensor("token_embd.weight", tmp_path, (307, 64))}
    model = create_family(build_config(header, tensors, "m.gguf")).architecture
    actual = serialize_architecture(model) | {
        "windows": [layer.mixer.window for layer in model.layers]
    }
    assert {name: actual[name] for name in expected} == expected


def test_chat_uses_the_files_tokenizer_and_template(run, store, tmp_path):
    source = write_gguf(tiny.make_model("llama").bfloat16().float(), tmp_path / "m.gguf")
    prompt = ["--prompt", "the  quick fox's 12 é\n", "--max-tokens", 8, "--json"]
    results = [run("generate", path, *prompt) for path in (source, store())]
    assert [result.stderr for result in results if result.returncode] == []
    actual, expected = (json.loads(result.stdout) for result in results)
    assert (actual["prompt_tokens"], actual["text"]) == (
        expected["prompt_tokens"],
        expected["text"],
    )


def test_sentencepiece_vocabulary_matches_sentencepiece(tmp_path):
    spm = pytest.importorskip("sentencepiece")
    with open(tiny.__file__) as file:
        lines = [line for line in file.read().splitlines() if "s>" not in line]
    spm.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_prefix=tmp_path / "m",
        vocab_size=600,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    expected = spm.SentencePieceProcessor(str(tmp_path / "m.model"))
    header = {
        "model": "llama",
        "tokens": [expected.id_to_piece(n) for n in range(600)],
        "bos_token_id": 1,
        "scores": [expected.get_score(n) for n in range(600)],
        "token_type": [2, 3, 3] + [6] * 256 + [1] * 341,
    }
    actual = TextCodec(*read_vocabulary({f"tokenizer.ggml.{k}": v for k, v in header.items()}, "m"))
    for line in [*filter(None, lines), "naïve 東京\n\tx"]:
        assert actual.encode(line, 999) == [1, *expected.encode(line)]
        assert actual.decode(actual.encode(line, 999)) == line


def replace_bytes(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new, 1))


TOKEN_LIST = b"tokenizer.ggml.tokens" + struct.pack("<II", 9, 8)


@pytest.mark.parametrize(
    ("corrupt", "error_pattern"),
    [
        (lambda p: os.truncate(p, p.stat().st_size - 999), "truncated"),
        (lambda p: os.truncate(p, 900), "truncated"),
        (lambda p: p.write_bytes(b""), "not a little-endian GGUF"),
        (lambda p: p.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs"),
        (lambda p: p.write_bytes(struct.pack("<4sIQQ", b"GGUF", 3, 1 << 60, 1)), "claims"),
        (lambda p: p.write_bytes(struct.pack("<4sIQQQ", b"GGUF", 3, 1, 1, 1 << 50)), "claims"),
        (
            lambda p: replace_bytes(
                p, TOKEN_LIST + p.read_bytes().split(TOKEN_LIST)[1][:8], TOKEN_LIST + b"\1" * 8
            ),
            "claims",
        ),
        (lambda p: replace_bytes(p, b"llama", b"mamba"), "mamba"),
        (lambda p: replace_bytes(p, b"gpt-2", b"jais2"), "jais2"),
        (
            lambda p: replace_bytes(p, b"blk.1.ffn_up", b"blk.1.ffn_xx"),
            "lacks the tensor layers.1.mlp.up",
        ),
        (
            lambda p: write_gguf(
                tiny.make_model("llama"), p, extra_tensors=[("blk.0.attn_q.scale", [1])]
            ),
            "attn_q.scale",
        ),
    ],
)
def test_corrupt_or_unsupported_file_is_rejected_by_name(tmp_path, corrupt, error_pattern):
    corrupt(source := write_gguf(tiny.make_model("llama"), tmp_path / "m.gguf"))
    with pytest.raises(CheckpointError, match=error_pattern) as error_info:
        convert(str(source), tmp_path / "store")
    assert "m.gguf" in str(error_info.value)
    assert not (tmp_path / "store").exists()
