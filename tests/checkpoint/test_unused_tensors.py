"""Tensors that the config does not imply are used, rejected or listed as skipped."""

import json
import shutil

import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import flashstream
from flashstream import CheckpointError
from flashstream.checkpoint.convert import Conversion, convert
from flashstream.checkpoint.resolve import make_local_source

TOKENS = tiny.make_tokens(20)
LAYER_PREFIX = "model.layers.1."


@pytest.fixture
def make_checkpoint(checkpoint, tmp_path):
    def make(name, added, **settings):
        directory = shutil.copytree(checkpoint(name), tmp_path / "model")
        tensors = {k: v.clone() for k, v in load_file(directory / "model.safetensors").items()}
        added = added(tensors) if callable(added) else {key: torch.ones(72) for key in added}
        save_file(tensors | added, directory / "model.safetensors")
        config = directory / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
        return directory

    return make


def convert_and_check_logits(directory, **options):
    part = convert(str(directory), directory.with_name("store"), "none", **options)
    logits = flashstream.load(directory.with_name("store")).logits(TOKENS)
    assert tiny.compute_mean_kl(tiny.compute_reference_logits(directory, TOKENS), logits) < 2e-5
    return part


@pytest.mark.parametrize("name", ["llama", "gpt2", "opt-post-norm", "gemma3", "granitemoe"])
@pytest.mark.parametrize("differs", [False, True])
def test_distinct_head_overrides_tied_embeddings(make_checkpoint, name, differs):
    def make_head(tensors):
        copy = next(v for k, v in tensors.items() if "embed_tokens" in k or "wte" in k).float()
        copy[-1] += differs
        return {"lm_head.weight": copy}

    part = convert_and_check_logits(make_checkpoint(name, make_head, tie_word_embeddings=True))
    assert ("embedding" in part.entries) == differs
    assert not part.info["skipped"]


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("llama", f"{LAYER_PREFIX}self_attn.q_proj.bias"),
        ("llama", f"{LAYER_PREFIX}mlp.down_proj.weight_scale"),
        ("llama", f"{LAYER_PREFIX}mlp.down_proj.weight_scale_inv"),
        ("llama", f"{LAYER_PREFIX}input_layernorm.bias"),
        ("llama", f"base_model.model.{LAYER_PREFIX}self_attn.v_proj.lora_A.default.weight"),
        ("llama", "model.embed_tokens.lora_embedding_A"),
        ("qwen2", f"{LAYER_PREFIX}self_attn.o_proj.bias"),
        ("gemma3", "lm_head.bias"),
        ("granitemoe", f"{LAYER_PREFIX}block_sparse_moe.input_linear.bias"),
        ("qwen3-moe", f"{LAYER_PREFIX}mlp.gate.e_score_correction_bias"),
        ("mixtral", f"{LAYER_PREFIX}block_sparse_moe.experts.2.w1.bias"),
    ],
)
def test_unused_tensor_of_a_used_module_is_rejected(make_checkpoint, name, tensor):
    with pytest.raises(CheckpointError, match=f"{tensor} in .* belongs to"):
        Conversion(make_local_source(str(make_checkpoint(name, [tensor]))), "q8")


def test_other_unused_tensors_are_summarized(make_checkpoint):
    added = [f"model.layers.{n}.self_attn.rotary_emb.inv_freq" for n in range(2)]
    added += [
        f"{LAYER_PREFIX}self_attn.k_proj.k_scale",
        "aux.norm.weight",
        "mtp.fc.weight",
        "score.weight",
    ]
    part = convert_and_check_logits(make_checkpoint("llama", added, num_hidden_layers=2))
    assert part.info["skipped"] == [
        "mtp",
        "aux.norm.weight",
        "model.layers.*.self_attn.rotary_emb.inv_freq (2 tensors)",
        f"{LAYER_PREFIX}self_attn.k_proj.k_scale",
        "model.layers.2 (9 tensors)",
        "score.weight",
    ]


def test_long_summary_is_truncated(make_checkpoint):
    added = [f"transformer.h.{n}.attn.{mask}" for n in (0, 1) for mask in ("bias", "masked_bias")]
    directory = make_checkpoint("gpt2", added + [f"value_head_{n}" for n in range(1000)])
    skipped = Conversion(make_local_source(str(directory)), "q8").info["skipped"]
    assert skipped[0] == "transformer.h.*.attn.bias (2 tensors)"
    assert skipped[8:] == ["and 994 more"]


def test_adapter_in_checkpoint_directory_requires_lora_flag(checkpoint_copy):
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(tiny.make_model("llama"), config).save_pretrained(checkpoint_copy)
    with pytest.raises(CheckpointError, match="--lora"):
        Conversion(make_local_source(str(checkpoint_copy)), "q8")
    convert_and_check_logits(checkpoint_copy, lora=str(checkpoint_copy))
