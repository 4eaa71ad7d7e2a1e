"""Tensor types that the installed gguf package lacks or cannot decode."""

import struct
import subprocess
import sys
from pathlib import Path

import converter_source
import numpy as np
import pytest
import tiny
import torch
from gguf_files import TOKENS, WIDE, measure_store_kl, run_converter
from safetensors.torch import load_file, save_file
from store_values import read_stored_matrices

import flashstream
from flashstream import CheckpointError
from flashstream.checkpoint.convert import convert
from flashstream.checkpoint.formats.weight_file import WeightFile
from flashstream.checkpoint.gguf.reader import read_header

TYPE_NAMES = ["Q1_0", "Q2_0", "F8_E4M3"]
SCRIPT = Path(__file__).parents[1] / "requantize_gguf.py"


@pytest.fixture(scope="module", params=["llama", "mixtral"])
def gguf_directory(request, build_once):
    def build(directory):
        model = tiny.make_model(request.param, **WIDE, num_hidden_layers=1, sliding_window=None)
        tiny.save_checkpoint(model, directory / "model")
        source = run_converter(directory / "model", directory / "f32.gguf")
        arguments = [converter_source.get_converter_directory(), source, *TYPE_NAMES]
        subprocess.run([sys.executable, SCRIPT, *arguments], check=True)

    return build_once(("newer types", request.param), build)


def read_tensors(path):
    return {tensor.name: tensor for tensor in read_header(WeightFile(path))[1]}


@pytest.mark.parametrize("type_name", TYPE_NAMES)
def test_store_holds_the_values_that_llama_cpp_decodes(gguf_directory, tmp_path, type_name):
    part = convert(str(gguf_directory / f"{type_name}.gguf"), store := tmp_path / "store")
    convert(str(gguf_directory / f"{type_name}-decoded.gguf"), tmp_path / "floats", "none")
    matrices = [m for entry in part.entries.values() for m in entry.table.matrices.values()]
    assert {matrix.encoding for matrix in matrices if matrix.is_quantized} == {type_name}
    for name in part.entries:
        if name != "tokenizer" and not name.endswith("scales"):
            expected = read_stored_matrices(tmp_path / "floats", name)
            np.testing.assert_equal(read_stored_matrices(store, name), expected)

    logits = flashstream.load(store).logits(TOKENS)
    assert tiny.compute_mean_kl(flashstream.load(tmp_path / "floats").logits(TOKENS), logits) < 0.01
    np.testing.assert_array_equal(tiny.load_streamed(store).logits(TOKENS), logits)


@pytest.mark.parametrize("type_name", TYPE_NAMES[:2])
def test_window_decodes_as_in_llama_cpp(gguf_directory, type_name):
    actual, expected = (
        read_tensors(gguf_directory / f"{type_name}{suffix}.gguf")["blk.0.attn_q.weight"]
        for suffix in ("", "-decoded")
    )
    window = range(3, 9), range(70, 200)
    np.testing.assert_array_equal(actual.read_floats(*window), expected.read_floats(*window))


def test_converters_fp8_matches_transformers(tmp_path):
    """Its sizes are not multiples of the store's FP8 block."""
    model = tiny.make_model("llama", num_hidden_layers=1)
    weights_path = tiny.save_checkpoint(model, tmp_path / "model") / "model.safetensors"
    tensors = load_file(weights_path)
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            scale = tensors[f"{name}_scale"] = weight.detach().abs().max().reshape(1) / 448
            tensors[name] = (weight.detach() / scale).to(torch.float8_e4m3fn)
            weight.data = tensors[name].float() * scale
    save_file(tensors, weights_path)
    source = run_converter(weights_path.parent, tmp_path / "m.gguf", "--outtype", "auto")
    assert read_tensors(source)["blk.0.ffn_down.weight"].dtype == "F8_E4M3"
    assert measure_store_kl(model, source, tmp_path / "store") < 2e-5
    assert flashstream.load(tmp_path / "store").stored.weights.info["quant"] == "F8_E4M3"


@pytest.mark.parametrize("code", [b"\x7f", b"\xff"])
def test_fp8_nan_is_rejected(gguf_directory, tmp_path, code):
    data = bytearray((source := gguf_directory / "F8_E4M3.gguf").read_bytes())
    last_row = read_tensors(source)["blk.0.attn_output.weight"].read_bytes(range(255, 256), 0, 256)
    offset = data.index(last_row.tobytes())
    data[offset : offset + 1] = code
    (tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(CheckpointError, match=r"attn_output.*NaN"):
        convert(str(tmp_path / "m.gguf"), tmp_path / "store")


@pytest.mark.parametrize(("type_id", "name"), [(143, r"143 \(PTQ1_0\)"), (1000, "1000,")])
def test_unknown_type_is_named(gguf_directory, tmp_path, type_id, name):
    data = bytearray((gguf_directory / "f32.gguf").read_bytes())
    tensor_name = b"blk.0.attn_q.weight"
    dimensions_offset = data.index(tensor_name) + len(tensor_name)
    struct.pack_into("<I", data, dimensions_offset + struct.calcsize("<IQQ"), type_id)
    (tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(CheckpointError, match=rf"attn_q\.weight .* has the ggml type {name}"):
        convert(str(tmp_path / "m.gguf"), tmp_path / "store")
