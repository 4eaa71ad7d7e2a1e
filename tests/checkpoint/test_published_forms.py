"""Checkpoints in the low-precision formats, and with the tensor names, that are published."""

import re
import shutil

import pytest
import tiny
import torch
from gguf_cases import pack_deepseek_v4, repack_checkpoint, save_case, update_config
from gguf_files import run_converter

import flashstream
from flashstream import CheckpointError
from flashstream.checkpoint.convert import convert
from flashstream.checkpoint.dry_run import predict_store_part
from flashstream.checkpoint.families import create_family
from flashstream.checkpoint.resolve import make_local_source
from flashstream.planning.stored_model import StoredModel
from flashstream.store.roles import TableRole

TOKENS = tiny.make_tokens(30)


@pytest.fixture
def measure_published_kl(checkpoint, tmp_path):
    """Return a function that converts a repacked checkpoint and returns its KL divergence.

    Its `pack(key, weight)` returns a weight's new values and its published tensors, or None.
    """

    def measure_kl(name, pack, **settings):
        directory = shutil.copytree(checkpoint(name), tmp_path / "model")
        expected = tiny.compute_logits(repack_checkpoint(directory, pack), TOKENS)
        update_config(directory, settings)
        assert convert(str(directory), tmp_path / "store", "none").info["skipped"] == []
        return tiny.compute_mean_kl(expected, flashstream.load(tmp_path / "store").logits(TOKENS))

    return measure_kl


def test_deepseek_v4_with_fp4_experts_and_native_names_converts(measure_published_kl, tmp_path):
    def pack_weight(key, weight):
        values, tensors = pack_deepseek_v4(key, weight)
        name = next(iter(tensors))
        scale = name.removesuffix("weight") + "scale"
        if re.search(r"\.attn\.w\w+\.weight", name):
            scales = 2.0 ** torch.randint(-9, -6, [size // 32 for size in weight.shape])
            expanded_scales = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)
            codes = (weight / expanded_scales).to(torch.float8_e4m3fn)
            return codes.float() * expanded_scales, {
                name: codes,
                scale: scales.to(torch.float8_e8m0fnu),
            }
        return values, tensors

    torch.manual_seed(0)
    scheme = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    assert measure_published_kl("deepseek-v4", pack_weight, quantization_config=scheme) < 1e-3
    (experts, *_) = StoredModel.open(tmp_path / "store").get_tables(TableRole.EXPERTS)
    assert {matrix.encoding for matrix in experts.matrices.values()} == {"MXFP4"}


def test_ministral_with_per_tensor_fp8_scales_converts(measure_published_kl):
    def pack_weight(key, weight):
        if key.endswith("_proj.weight"):
            scale = weight.float().abs().max() / 400
            codes = (weight / scale).to(torch.float8_e4m3fn)
            unused = {key.removesuffix("weight") + "activation_scale": torch.tensor(1.0)}
            return codes.float() * scale, {key: codes, f"{key}_scale_inv": scale, **unused}

    scheme = {"quant_method": "fp8", "weight_block_size": None}
    assert measure_published_kl("ministral3", pack_weight, quantization_config=scheme) < 2e-5


def test_qwen4_with_fp8_ngram_shards_converts(measure_published_kl):
    def pack_weight(key, weight):
        if table := re.fullmatch(r"(.*)\.shard_\d+\.weight", key):
            codes, scale = (weight * 256).to(torch.float8_e4m3fn), torch.tensor([1 / 256])
            return codes.float() * scale, {key: codes, f"{table[1]}.weight_scale": scale}

    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    assert measure_published_kl("qwen4-moe", pack_weight, quantization_config=scheme) < 2e-5


def make_int4_scheme(**changes):
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    group = {"targets": ["Linear"], "weights": weights | {"group_size": 32} | changes}
    scheme = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return scheme | {"config_groups": {"group_0": group}}


@pytest.mark.parametrize("group_size", [32, 64])
def test_kimi_with_int4_experts_converts(hub, tmp_path, group_size):
    def pack_weight(key, weight):
        if re.search(r"\.experts\.\d", key):
            codes = torch.randint(16, weight.shape)
            scales = (0.02 + torch.rand(len(weight), weight.shape[1] // group_size) / 50).bfloat16()
            words = (codes.view(len(weight), -1, 8) << torch.arange(0, 32, 4)).sum(-1).int()
            parts = {"packed": words, "scale": scales, "shape": torch.tensor(weight.shape).int()}
            values = (codes - 8) * scales.float().repeat_interleave(group_size, 1)
            return values, {f"{key}_{name}": tensor for name, tensor in parts.items()}

    def get_expert_encodings(tables):
        experts = (table for table in tables if table.name.endswith("/experts"))
        return {matrix.encoding for table in experts for matrix in table.matrices.values()}

    model = save_case("kimi-k2.5", directory := tmp_path / "model", hidden_size=128)
    text_config = model.config.text_config.to_dict() | {"model_type": "kimi_k2"}
    expected = tiny.compute_logits(repack_checkpoint(directory, pack_weight), TOKENS)
    scheme = {"quantization_config": make_int4_scheme(group_size=group_size)}
    update_config(directory, {"text_config": text_config | scheme | {"scoring_func": "sigmoid"}})

    # llama.cpp's converter decodes the format on its own, and so checks `pack_weight`.
    convert(str(run_converter(directory, tmp_path / "m.gguf")), tmp_path / "decoded", "none")
    hub.publish("acme/kimi", directory)
    part = convert("acme/kimi", tmp_path / "copied", "none")
    for name, tolerance in {"decoded": 2e-5, "copied": 1e-3}.items():
        logits = flashstream.load(tmp_path / name).logits(TOKENS)
        assert tiny.compute_median_kl(expected, logits) < tolerance
    for weights in (part, predict_store_part(make_local_source(str(directory)), "q8")):
        assert get_expert_encodings(entry.table for entry in weights.entries.values()) == {"Q4_0"}


@pytest.mark.parametrize(
    ("scheme", "error_pattern"),
    [
        (make_int4_scheme(num_bits=8), "num_bits"),
        (make_int4_scheme(symmetric=False), "symmetric"),
        (make_int4_scheme(group_size=16), "group_size"),
        (make_int4_scheme() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (make_int4_scheme() | {"format": "nvfp4-pack-quantized"}, "compressed-tensors"),
    ],
)
def test_other_compressed_tensors_schemes_are_rejected(scheme, error_pattern):
    with pytest.raises(CheckpointError, match=error_pattern):
        create_family({"model_type": "kimi_k25", "text_config": {"quantization_config": scheme}})
