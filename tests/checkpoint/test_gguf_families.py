"""Every family, from the files that llama.cpp's converter writes."""

import os

import gguf
import numpy as np
import pytest
import tiny
import torch
from gguf_cases import CASES, make_case, save_case, update_config
from gguf_files import GgufFile, make_random_blocks, measure_store_kl, run_converter
from tiny_mtp import measure_mtp_kl

import flashstream
from flashstream import CheckpointError
from flashstream.checkpoint.convert import Conversion, convert
from flashstream.checkpoint.formats.weight_file import WeightFile
from flashstream.checkpoint.gguf.mappings import MAPPINGS
from flashstream.checkpoint.gguf.reader import read_header
from flashstream.checkpoint.resolve import make_local_source

TOKENS, SEED = tiny.make_tokens(75), 2
# The converter fails on --fuse-gate-up-exps for other architectures.
FUSES_EXPERTS = ("qwen3next", "qwen35moe", "qwen4exp", "gemma4")


@pytest.fixture(scope="module")
def convert_case(build_once):
    """Return a getter of a case's GGUF file, which is beside its `model` and `logits.npy`."""

    def get_path(name):
        if name == "qwen4" and "LLAMA_CPP_SOURCE" not in os.environ:
            pytest.skip("the pinned converter lacks dense Qwen4")

        def build(directory):
            model = save_case(name, directory / "model", seed=SEED)
            np.save(directory / "logits.npy", tiny.compute_logits(model, TOKENS))
            run_converter(directory / "model", directory / "m.gguf")

        return build_once(("gguf", name), build) / "m.gguf"

    return get_path


def assert_logits_match(case_path, path, store):
    """Convert `path`, compare it with the logits of `case_path`, and return the loaded model."""
    convert(str(path), store, "none")
    model, expected = flashstream.load(store), np.load(case_path.with_name("logits.npy"))
    assert tiny.compute_median_kl(expected, model.logits(TOKENS)) < 2e-5
    return model


def open_conversion(path):
    return Conversion(make_local_source(str(path)), "none")


def encode_tables(path, quant="none"):
    """Return the layout and the bytes of each table that the file becomes."""
    tables = {}
    for spec in Conversion(make_local_source(str(path)), quant).specs:
        side_scales = []
        chunks = [*spec.iter_batches(side_scales.append), *side_scales]
        tables[spec.table.name] = spec.table, hash(b"".join(map(np.ndarray.tobytes, chunks)))
    return tables


def test_every_architecture_has_a_case():
    assert {case.architecture for case in CASES.values()} == MAPPINGS.keys()


@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers(convert_case, tmp_path, name):
    path = convert_case(name)
    assert read_header(WeightFile(path))[0]["general.architecture"] == CASES[name].architecture
    model = assert_logits_match(path, path, tmp_path)
    assert model.stored.weights.info["skipped"] == []
    if CASES[name].has_mtp:
        assert measure_mtp_kl(*make_case(name, seed=SEED), model) < 2e-5


@pytest.mark.parametrize("name", CASES)
def test_fusing_options_change_no_byte(convert_case, tmp_path, name):
    path = convert_case(name)
    options = ["--fuse-gate-up-exps"] * (CASES[name].architecture in FUSES_EXPERTS)
    fused_path = run_converter(path.with_name("model"), tmp_path / "m.gguf", "--fuse-qkv", *options)
    assert encode_tables(fused_path) == encode_tables(path)


@pytest.fixture(scope="module")
def quantized_qwen4(build_once):
    """Return the Q8_0 files of one model, with every fusion and with none."""

    def build(directory):
        save_case("qwen4-moe", source := directory / "model", moe_intermediate_size=64)
        options = ["--outtype", "q8_0", "--fuse-qkv", "--fuse-gate-up-exps"]
        run_converter(source, directory / "fused.gguf", *options)
        update_config(source, {"quantization_config": {"ignore": []}})  # disables default fusions
        run_converter(source, directory / "unfused.gguf", *options[:2])

    directory = build_once("quantised qwen4", build)
    return directory / "fused.gguf", directory / "unfused.gguf"


def test_quantized_blocks_are_split_exactly(quantized_qwen4):
    fused_types, unfused_types = (GgufFile(path).types for path in quantized_qwen4)
    fused_names = fused_types.keys() - unfused_types.keys()
    assert {name.split(".")[2] for name in fused_names} == {
        "attn_qkv",
        "attn_qkv_gate",
        "ssm_beta_alpha",
        "hc_attn_down_inject",
        "hc_ffn_down_inject",
        "ffn_gate_up_exps",
    }
    assert {fused_types[name].name for name in fused_names} == {"Q8_0"}
    fused_tables, unfused_tables = (encode_tables(path, "q8") for path in quantized_qwen4)
    assert fused_tables == unfused_tables


def test_pull_splits_fused_tensors(quantized_qwen4, hub, tmp_path):
    hub.publish("acme/m-GGUF", {"m-Q8_0.gguf": quantized_qwen4[0].read_bytes()})
    convert("acme/m-GGUF", tmp_path / "pulled")
    convert(str(quantized_qwen4[1]), tmp_path / "local")
    logits = (flashstream.load(tmp_path / name).logits(TOKENS) for name in ("pulled", "local"))
    np.testing.assert_array_equal(*logits)


@pytest.mark.parametrize("row_count", [3, 100, 449])
def test_fused_tensor_of_the_wrong_size_is_rejected(convert_case, tmp_path, row_count):
    file, name = GgufFile(convert_case("qwen4-moe")), "blk.0.attn_qkv_gate.weight"
    file.tensors[name] = np.ones((row_count, 96), np.float32)
    with pytest.raises(CheckpointError, match=name):
        open_conversion(file.write(tmp_path / "m.gguf"))


def test_gemma3_accepts_ollama_rope_keys(convert_case, tmp_path):
    path = convert_case("gemma3")
    file = GgufFile(path)
    file.keys["rope.global.freq_base"] = file.keys.pop("rope.freq_base")
    file.keys["rope.local.freq_base"] = file.keys.pop("rope.freq_base_swa")
    assert_logits_match(path, file.write(tmp_path / "m.gguf"), tmp_path / "store")


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "qwen3-next"])
def test_qwen_in_ollama_layout_matches_transformers(convert_case, tmp_path, name):
    path = convert_case(name)
    file = GgufFile(path)
    renamed = {key.replace("ssm_dt.bias", "ssm_dt"): data for key, data in file.tensors.items()}
    file.tensors = {key.replace("blk.4.", "mtp.layers.0."): data for key, data in renamed.items()}
    file.tensors |= dict.fromkeys(["v.blk.0.attn_q.weight", "v.merger.norm.bias"], np.ones(8, "f"))
    file.architecture = "qwen35" if name == "qwen3.5" else "qwen35moe"
    file.keys |= {
        "block_count": 4,
        "nextn_predict_layers": None,
        "attention.head_count_kv": [0, 2, 0, 2],
        "ssm.v_head_reordered": None if name == "qwen3-next" else True,
        "norm_top_k_prob": True,
        "mrope_sections": [1, 1, 1],
        "rope.mrope_interleaved": True,
        "vision.block_count": 1,
        "image_token_id": 5,
    }
    model = assert_logits_match(path, file.write(tmp_path / "sha256-0123"), tmp_path / "store")
    assert model.stored.weights.info["skipped"] == ["mtp", "vision"]


def test_legacy_deepseek_with_fused_kv_b_matches_transformers(convert_case, tmp_path):
    path = convert_case("moonlight")
    file = GgufFile(path)
    for name in ("key", "value"):
        file.keys[f"attention.{name}_length"] = file.keys.pop(f"attention.{name}_length_mla")
    for n, layer in enumerate(make_case("moonlight", seed=SEED)[0].model.layers):
        del file.tensors[f"blk.{n}.attn_k_b.weight"], file.tensors[f"blk.{n}.attn_v_b.weight"]
        weight = layer.self_attn.kv_b_proj.weight.numpy(force=True)
        file.tensors[f"blk.{n}.attn_kv_b.weight"] = weight
    assert_logits_match(path, file.write(tmp_path / "m.gguf"), tmp_path / "store")


def test_gemma4_expert_scales_may_be_nvfp4_scales(tmp_path):
    model = save_case("gemma4-moe", tmp_path / "model")
    file = GgufFile(run_converter(tmp_path / "model", tmp_path / "f32.gguf"))
    for n, layer in enumerate(model.model.layers):
        name, down = f"blk.{n}.ffn_down_exps.weight", layer.experts.down_proj
        file.tensors[name], values = make_random_blocks("NVFP4", down.shape, 0.15, seed=n)
        file.types[name], down.data = gguf.GGMLQuantizationType.NVFP4, torch.tensor(values)
    path = file.write(tmp_path / "m.gguf")
    # The inputs of quantised weights are rounded.
    assert measure_store_kl(model, path, tmp_path / "store", "none") < 1e-3


def test_second_mtp_block_is_skipped(convert_case, tmp_path):
    file = GgufFile(convert_case("qwen4-moe"))
    mtp_names = [name for name in file.tensors if name.startswith("blk.4.")]
    file.tensors |= {name.replace("blk.4.", "blk.5."): file.tensors[name] for name in mtp_names}
    file.keys |= {"block_count": 6, "nextn_predict_layers": 2}
    conversion = open_conversion(file.write(tmp_path / "m.gguf"))
    assert conversion.architecture.mtp_layer
    assert conversion.info["skipped"] == ["blk.5"]


def test_incomplete_mtp_block_is_skipped(convert_case, tmp_path):
    file = GgufFile(convert_case("glm4-moe"))
    del file.tensors["blk.3.nextn.hnorm.weight"]
    conversion = open_conversion(file.write(tmp_path / "m.gguf"))
    assert (conversion.architecture.mtp_layer, conversion.info["skipped"]) == (None, ["mtp"])


def test_deepseek_v4_may_declare_an_absent_mtp_block(convert_case, tmp_path):
    file = GgufFile(convert_case("deepseek-v4"))
    file.keys["nextn_predict_layers"] = 1
    assert len(open_conversion(file.write(tmp_path / "m.gguf")).architecture.layers) == 3


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "attention.causal", False),
        ("llama", "rope.dimension_count", 6),
        ("llama", "rope.scaling.attn_factor", 1.5),
        ("llama", "expert_group_count", 2),
        ("olmoe", "attention.clamp_kqv", 8.0),
        ("qwen3", "rope.scaling.yarn_ext_factor", 0.5),
        ("qwen3-moe", "norm_top_k_prob", False),
        ("granitemoe", "rope.scaling.finetuned", False),
        ("qwen4-moe", "attention.compress_ratios", [0, 4, 0, 0]),
        ("qwen4-moe", "ple.head_vocab_sizes", [503, 509, 521, 524]),
        ("qwen4-moe", "ple.head_offsets", [0, 0, 0, 0]),
        ("qwen4-moe", "ple.layer_multipliers", [3, 5]),
        ("gemma4-moe", "attention.sliding_window_pattern", [True, False, True]),
        ("gemma4-moe", "feed_forward_length", [300, 300, 450]),
        ("gemma4-moe", "rope.dimension_count_swa", 8),
        ("gemma4-moe", "rope.scaling.factor", 2.0),
        ("moonlight", "expert_gating_func", None),
        ("moonlight", "attention.temperature_scale", 0.1),
        ("deepseek-v4", "swiglu_clamp_shexp", [1.5, 1.5, 7.0]),
        ("deepseek-v4", "expert_weights_norm", False),
        ("nemotron-h-moe", "expert_used_count", [0, 3, 0, 2, 0, 3]),
        ("nemotron-h-moe", "moe_latent_size", 32),
        ("lfm2-moe", "attention.head_count_kv", [0, 2]),
        ("muse-glimmer", "rope.freq_base_swa", 7.0),
        # Keys that are unknown, or that another architecture acts on.
        ("qwen3.5", "/prism.hadamard.version", 1),
        ("llama", "/prism.hadamard.weight_names", ["blk.0.attn_q.weight"]),
        ("llama", "/acme.activation_scale", 0.5),
        ("llama", "attention.max_alibi_bias", 8.0),
        ("llama", "final_logit_softcapping", 30.0),
        ("llama", "logit_scale", 2.0),
        ("llama", "hidden_activation", "relu"),
        ("qwen3", "attention.rope_pattern", [True, False, True]),
        ("qwen3", "attention.uses_key_norm", False),
        ("gemma3", "rope.global.freq_base", 100.0),
        ("mixtral", "expert_weights_scale", 2.5),
    ],
)
def test_unsupported_key_is_rejected_by_name(convert_case, tmp_path, name, key, value):
    file = GgufFile(convert_case(name))
    file.keys[key] = value
    with pytest.raises(CheckpointError, match=key.lstrip("/")):
        open_conversion(file.write(tmp_path / "m.gguf"))


def test_metadata_is_accepted(convert_case, tmp_path):
    path = convert_case("llama")
    file = GgufFile(path)
    file.keys |= {
        "general.base_model.count": 1,
        "general.sampling.top_k": 40,
        "/quantize.imatrix.entries_count": 280,
        "/mradermacher.quantize_version": "2",
        "/acme.datasets": ["a", "b"],
        "tensor_data_layout": "Meta AI original pth",
        "rope.scaling.finetuned": True,
        "attention.max_alibi_bias": 0.0,
        "expert_count": 0,
        "pooling_type": 3,
    }
    assert encode_tables(file.write(tmp_path / "m.gguf")) == encode_tables(path)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("gemma4-moe", "rope_freqs.weight"), ("muse-glimmer", "blk.1.attn_k_norm.weight")],
)
def test_modified_setting_tensor_is_rejected(convert_case, tmp_path, name, tensor):
    file = GgufFile(convert_case(name))
    file.tensors[tensor][1] = 2
    with pytest.raises(CheckpointError, match=tensor):
        open_conversion(file.write(tmp_path / "m.gguf"))
