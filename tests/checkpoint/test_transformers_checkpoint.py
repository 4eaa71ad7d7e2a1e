"""Directory layouts and weight formats of transformers checkpoints."""

import json
import os
import shutil
from contextlib import suppress

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import flashstream
from flashstream import CheckpointError
from flashstream.checkpoint.convert import convert
from flashstream.cli import conversion
from flashstream.cli.options import QuantChoice
from flashstream.planning.stored_model import StoredModel
from flashstream.store.roles import TableRole

TOKENS = tiny.make_tokens(20)
WEIGHTS = "model.safetensors"


@pytest.fixture
def copy_checkpoint(checkpoint, tmp_path):
    return lambda name="llama": shutil.copytree(checkpoint(name), tmp_path / "my modèle (1)")


def compute_logits(directory, quant="q8", **options):
    convert(str(directory), directory.with_name("store"), quant, **options)
    return flashstream.load(directory.with_name("store")).logits(TOKENS)


def pop_weights(directory):
    tensors = {name: tensor.clone() for name, tensor in load_file(directory / WEIGHTS).items()}
    (directory / WEIGHTS).unlink()
    return tensors


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def save_sharded(
    directory, tensors=None, index=WEIGHTS, name="model-{:05}-of-00003.safetensors", save=save_file
):
    """Distribute tensors round-robin over three shards."""
    tensors, weight_map = tensors or pop_weights(directory), {}
    for shard in range(3):
        keys = sorted(tensors)[shard::3]
        save({key: tensors[key] for key in keys}, directory / name.format(shard + 1))
        weight_map |= dict.fromkeys(keys, name.format(shard + 1))
    if index:
        (directory / f"{index}.index.json").write_text(json.dumps({"weight_map": weight_map}))


def rename_tensors(change):
    return lambda f: save_file({change(k): v for k, v in pop_weights(f).items()}, f / WEIGHTS)


def make_symlink(path, target):
    with suppress(OSError):
        path.symlink_to(os.path.normpath(target))
    if not path.is_symlink():
        pytest.skip("this system makes no links")


def replace_with_symlinks(directory):
    (blobs := directory.with_name("blobs")).mkdir()
    save_sharded(directory)
    for number, path in enumerate(list(directory.iterdir())):
        path.rename(blobs / str(number))
        make_symlink(path, f"../blobs/{number}")


def add_unrelated_files(directory):
    save_sharded(directory, index=None)
    for name in (
        "consolidated.safetensors",
        "._model.safetensors",
        "optimizer.pt",
        "m.gguf",
        "pytorch_model.bin",
        "model-old.safetensors",
        "modeling.py",
    ):
        (directory / name).write_text("raise SystemExit")


def rename_weight_file(directory):
    (directory / WEIGHTS).rename(directory / "weights v2.safetensors")
    (directory / "adapter_model.safetensors").write_text("something else")


def save_pickled_shards(directory):
    save_sharded(
        directory, None, "pytorch_model.bin", "pytorch_model-{:05}-of-00003.bin", torch.save
    )


def save_legacy_pickle(directory, **extra):
    path = directory / "pytorch_model.bin"
    torch.save({**pop_weights(directory), **extra}, path, _use_new_zipfile_serialization=False)


def save_legacy_pickle_of_views(directory):
    path, weights = directory / "pytorch_model.bin", pop_weights(directory)
    for name, weight in weights.items():
        padded = torch.cat([weight, weight], -1).transpose(0, -1).contiguous().transpose(0, -1)
        weights[name] = torch.nn.Parameter(padded[..., weight.shape[-1] :])
    torch.save(weights, path, _use_new_zipfile_serialization=False)


def truncate_legacy_pickle(directory):
    save_legacy_pickle(directory)
    (path := directory / "pytorch_model.bin").write_bytes(path.read_bytes()[:-100])


def add_bom_and_crlf(directory):
    (directory / "config.json").write_text(
        (directory / "config.json").read_text(), "utf-16", newline="\r\n"
    )
    for path in (*directory.glob("tokenizer*"), directory / "chat_template.jinja"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")


@pytest.mark.parametrize(
    "change",
    [
        save_sharded,
        replace_with_symlinks,
        add_unrelated_files,
        rename_weight_file,
        save_pickled_shards,
        save_legacy_pickle,
        save_legacy_pickle_of_views,
        add_bom_and_crlf,
        rename_tensors(lambda name: f"_orig_mod.module.{name}"),
    ],
)
def test_directory_variant_gives_the_same_logits(copy_checkpoint, store, change):
    change(directory := copy_checkpoint())
    np.testing.assert_array_equal(
        compute_logits(directory), flashstream.load(store()).logits(TOKENS)
    )


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe"])
def test_fused_and_separate_experts_give_the_same_logits(copy_checkpoint, store, name):
    directory, fused = copy_checkpoint(name), tiny.make_model(name).bfloat16().state_dict()
    assert any(".experts.0." in key for key in pop_weights(directory))
    assert any(key.endswith("experts.gate_up_proj") for key in fused)
    save_file(fused, directory / WEIGHTS)
    np.testing.assert_array_equal(
        compute_logits(directory), flashstream.load(store(name)).logits(TOKENS)
    )


def test_lm_head_is_required_only_if_untied(copy_checkpoint):
    tensors = pop_weights(directory := copy_checkpoint())
    del tensors["lm_head.weight"]
    save_file(tensors, directory / WEIGHTS)
    with pytest.raises(CheckpointError, match=r"lacks the tensor lm_head\.weight"):
        compute_logits(directory)
    edit_config(directory, tie_word_embeddings=True)
    assert (
        tiny.compute_mean_kl(
            tiny.compute_reference_logits(directory, TOKENS), compute_logits(directory, "none")
        )
        < 2e-5
    )


@pytest.mark.parametrize(
    ("name", "legacy_config"),
    [
        (
            "qwen3",
            {
                "rope_theta": 300,
                "rope_scaling": {
                    "type": "yarn",
                    "factor": 4.0,
                    "original_max_position_embeddings": 64,
                },
            },
        ),
        (
            "phi3",
            {
                "rope_theta": 200,
                "partial_rotary_factor": 0.5,
                "rope_scaling": {
                    "type": "su",
                    "short_factor": [1, 1.3, 2],
                    "long_factor": [1.5, 4, 9],
                },
                "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
            },
        ),
        (
            "gemma3",
            {
                "rope_theta": 5000,
                "rope_local_base_freq": 100,
                "layer_types": None,
                "sliding_window_pattern": 3,
                "rope_scaling": {"rope_type": "linear", "factor": 8},
            },
        ),
    ],
)
def test_legacy_rope_keys_give_the_same_logits(copy_checkpoint, store, name, legacy_config):
    edit_config(directory := copy_checkpoint(name), rope_parameters=None, **legacy_config)
    np.testing.assert_array_equal(
        compute_logits(directory), flashstream.load(store(name)).logits(TOKENS)
    )


@pytest.mark.parametrize(
    ("name", "kind", "vision"),
    [
        ("gemma3", "gemma3", {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}),
        ("qwen3.5", "qwen3_5", {"depth": 1, "num_heads": 2, "out_hidden_size": 72}),
    ],
)
def test_multimodal_checkpoint_converts_to_its_text_model(capsys, tmp_path, name, kind, vision):
    text = tiny.make_model(name)
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=text.config.to_dict(),
        tie_word_embeddings=text.config.tie_word_embeddings,
        vision_config={"hidden_size": 72, "intermediate_size": 32, **vision},
    )
    multimodal = transformers.AutoModelForImageTextToText.from_config(config)
    multimodal.model.language_model.load_state_dict(text.model.state_dict())
    multimodal.lm_head.load_state_dict(text.lm_head.state_dict())
    source = tiny.save_checkpoint(multimodal, tmp_path / "model")
    conversion.convert(str(source), tmp_path / "store", QuantChoice.none)
    assert "vis" in capsys.readouterr().out.split("Skipped")[1]
    expected = text(torch.tensor([TOKENS])).logits[0].detach().numpy()
    assert (
        tiny.compute_mean_kl(expected, flashstream.load(tmp_path / "store").logits(TOKENS)) < 2e-5
    )


@pytest.mark.parametrize("location", ["tokenizer_config.json", "chat_template.json", "list", None])
def test_chat_template_is_found_in_every_location(copy_checkpoint, location):
    (directory := copy_checkpoint()).joinpath("chat_template.jinja").unlink()
    path = directory / (location if location and "." in location else "tokenizer_config.json")
    template = (
        [{"name": "default", "template": tiny.TEMPLATE}] if location == "list" else tiny.TEMPLATE
    )
    settings = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({**settings, "chat_template": template if location else None}))
    compute_logits(directory)
    text = flashstream.load(directory.with_name("store")).text
    prompt = text.decode(text.encode_chat([{"role": "user", "content": "hi"}], 99))
    assert prompt == ("user: hiassistant: " if location else "hi")


def test_fp8_scales_are_found_in_other_shards(copy_checkpoint):
    tensors, packed = pop_weights(directory := copy_checkpoint("qwen3-moe")), {}
    for name, weight in tensors.items():
        packed[name] = weight
        if name.endswith("_proj.weight"):
            scales = torch.rand([-(-size // 32) for size in weight.shape]) / 100 + 0.003
            spread = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)
            spread = spread[: len(weight), : weight.shape[1]]
            packed[name], packed[f"{name}_scale_inv"] = (
                (weight / spread).to(torch.float8_e4m3fn),
                scales,
            )
            tensors[name] = packed[name].float() * spread
    save_file(tensors, directory / WEIGHTS)
    expected = tiny.compute_reference_logits(directory, TOKENS)
    (directory / WEIGHTS).unlink()
    save_sharded(directory, packed)
    with pytest.raises(CheckpointError, match="F8_E4M3"):
        compute_logits(directory)
    edit_config(
        directory, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]}
    )
    assert tiny.compute_mean_kl(expected, compute_logits(directory, "none")) < 2e-5


def test_mxfp4_experts_stay_at_4_bits(copy_checkpoint):
    tensors, packed = pop_weights(directory := copy_checkpoint("gpt-oss")), {}
    for name, weight in tensors.items():
        if name.endswith("_proj"):
            shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(119, 122, shape, dtype=torch.uint8)
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            tensors[name] = convert_moe_packed_tensors(blocks, scales)
        else:
            packed[name] = weight
    save_file(tensors, directory / WEIGHTS)
    expected = tiny.compute_reference_logits(directory, TOKENS)
    (directory / WEIGHTS).unlink()
    save_sharded(directory, packed)
    edit_config(directory, quantization_config={"quant_method": "mxfp4"})
    assert (
        tiny.compute_mean_kl(expected, compute_logits(directory, "none")) < 1e-3
    )  # only the inputs are rounded
    (experts, *_) = StoredModel.open(directory.with_name("store")).get_tables(TableRole.EXPERTS)
    assert {experts.matrices[name].encoding for name in ("up", "down")} == {"MXFP4"}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "llama",
            {
                "target_modules": "all-linear",
                "rank_pattern": {"v_proj": 2},
                "alpha_pattern": {"layers.1.mlp.up_proj": 3},
                "modules_to_save": ["lm_head"],
            },
        ),
        ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"], "use_rslora": True}),
        ("gemma3", {"target_modules": ["embed_tokens", "k_proj"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    ],
)
def test_merged_lora_matches_peft(copy_checkpoint, tmp_path, name, options):
    base = transformers.AutoModelForCausalLM.from_pretrained(
        directory := copy_checkpoint(name), dtype=torch.float32
    )
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **options)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += weight.requires_grad * 0.05 * torch.randn_like(weight)
        expected = model(torch.tensor([TOKENS])).logits[0].numpy()
    model.save_pretrained(tmp_path / "adapter")
    assert tiny.compute_mean_kl(expected, compute_logits(directory, "none")) > 0.01
    with pytest.raises(flashstream.StoreError, match="--force"):
        compute_logits(directory, "none", lora=str(tmp_path / "adapter"))
    assert (
        tiny.compute_mean_kl(
            expected, compute_logits(directory, "none", lora=str(tmp_path / "adapter"), force=True)
        )
        < 2e-5
    )


@pytest.mark.parametrize(
    ("options", "base", "pattern"),
    [({"use_dora": True}, "llama", "use_dora"), ({}, "llama-wide", "another model")],
)
def test_unsupported_adapter_is_rejected(copy_checkpoint, tmp_path, options, base, pattern):
    config = peft.LoraConfig(target_modules=["q_proj"], **options)
    peft.get_peft_model(tiny.make_model(base), config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(CheckpointError, match=pattern):
        compute_logits(copy_checkpoint(), lora=str(tmp_path / "adapter"))


class CodeExecutionProbe:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def delete_shard(directory, index):
    save_sharded(directory, index=index)
    (directory / "model-00002-of-00003.safetensors").unlink()


def break_symlink(directory):
    (directory / WEIGHTS).unlink()
    make_symlink(directory / WEIGHTS, "../blobs/1")


def fill_with_nan(directory):
    tensors = pop_weights(directory)
    tensors["model.layers.2.mlp.up_proj.weight"][:] = torch.nan
    save_file(tensors, directory / WEIGHTS)


def truncate_pickle(directory):
    save_pickled_shards(directory)
    os.truncate(directory / "pytorch_model-00002-of-00003.bin", 5000)


@pytest.mark.parametrize(
    ("corrupt", "pattern"),
    [
        (lambda f: delete_shard(f, WEIGHTS), r"00002-of-00003\.safetensors is missing; download"),
        (lambda f: delete_shard(f, None), r"00002-of-00003\.safetensors is missing; download"),
        (break_symlink, "a link whose target is missing"),
        (fill_with_nan, r"layers\.2\.mlp\.up_proj.*NaN"),
        (truncate_pickle, r"00002-of-00003\.bin is .*corrupt"),
        (lambda f: (f / WEIGHTS).write_bytes(b"\xff" * 7 + b"\0{}"), "corrupt"),
        (
            lambda f: torch.save(
                {**pop_weights(f), "x": CodeExecutionProbe(f / "store")}, f / "pytorch_model.bin"
            ),
            "never run",
        ),
        (lambda f: save_legacy_pickle(f, x=CodeExecutionProbe(f / "store")), "never run"),
        (truncate_legacy_pickle, "truncated or corrupt"),
    ],
)
def test_corrupt_checkpoint_is_rejected_before_writing(copy_checkpoint, corrupt, pattern):
    corrupt(directory := copy_checkpoint())
    with pytest.raises(CheckpointError, match=pattern):
        convert(str(directory), directory / "store")
    assert not (directory / "store").exists()
