"""A quantised GGUF keeps its bits."""

import gguf
import numpy as np
import pytest
import tiny
import torch
from gguf import GGMLQuantizationType as Type
from gguf_files import TOKENS, WIDE, measure_store_kl, write_gguf
from safetensors.torch import save_file
from store_values import read_stored_matrices

import flashstream
from flashstream import CheckpointError
from flashstream.calibration.calibrate import calibrate
from flashstream.checkpoint.convert import convert
from flashstream.checkpoint.formats.tensors import FileTensor
from flashstream.checkpoint.formats.weight_file import WeightFile
from flashstream.checkpoint.gguf.blocks import QuantizedTensor
from flashstream.store import encode
from flashstream.store.block_order import to_stored_order
from flashstream.store.encodings import GGUF_ENCODINGS
from flashstream.store.layouts import BlockOrder, Matrix
from flashstream.store.manifest import read_manifest

DECODED_TYPES = [
    type_name.name
    for type_name in Type
    if hasattr(gguf.quants, type_name.name) and type_name != Type.BF16
]
COPIED_TYPES = [type_name for type_name in DECODED_TYPES if type_name != "TQ1_0"]


@pytest.mark.parametrize("type_name", COPIED_TYPES)
@pytest.mark.parametrize("form", ["plain", "bands", "columns"])
def test_random_blocks_decode_as_in_gguf_package(tmp_path, type_name, form):
    shape = gguf.quant_shape_to_byte_shape((70, 768), Type[type_name])
    blocks = np.random.default_rng(0).integers(0, 256, shape, "B")
    encoding = GGUF_ENCODINGS[type_name].name
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, Type[type_name])
        if form == "columns":
            matrix = Matrix(encoding, 768, 70, 1, by_columns=True)
            actual = encode.decode_columns(*encode.transpose_blocks(blocks, matrix), matrix).T
        else:
            matrix = Matrix(encoding, 70, 768, 32, order=BlockOrder(form))
            actual = encode.decode_rows(to_stored_order(blocks, matrix), matrix)[:70]
    is_finite = np.isfinite(values).reshape(-1, 32).all(1).repeat(32).reshape(values.shape)
    assert is_finite.mean() > 0.9
    np.testing.assert_array_equal(actual[is_finite], values[is_finite])


@pytest.mark.parametrize("type_name", COPIED_TYPES)
def test_conversion_preserves_values(tmp_path, type_name):
    model = tiny.make_model("llama", **WIDE, num_hidden_layers=1, tie_word_embeddings=False)
    write_gguf(model, tmp_path / "m.gguf", lambda name: "F16" if "attn_o" in name else type_name)
    store = tmp_path / "store"
    assert convert(str(tmp_path / "m.gguf"), store).info["quant"] == "GGUF"
    layer, ffn = model.model.layers[0], read_stored_matrices(store, "layers/0/ffn")
    attention = [getattr(layer.self_attn, f"{name}_proj").weight for name in "qkv"]
    for actual, expected in [
        (ffn["up"][::2], layer.mlp.gate_proj.weight),
        (ffn["up"][1::2], layer.mlp.up_proj.weight),
        (ffn["down"], layer.mlp.down_proj.weight),
        (read_stored_matrices(store, "layers/0/qkv")["rows"], torch.cat(attention)),
        (read_stored_matrices(store, "layers/0/out")["rows"], layer.self_attn.o_proj.weight),
        (read_stored_matrices(store, "head")["rows"], model.lm_head.weight),
    ]:
        np.testing.assert_array_equal(actual, expected.detach().numpy())


def test_non_finite_scale_is_rejected(tmp_path):
    model = tiny.make_model("llama", **WIDE, num_hidden_layers=1)
    source = write_gguf(model, tmp_path / "m.gguf", lambda name: "Q4_K")
    (up,) = (t for t in gguf.GGUFReader(source, "r+").tensors if "ffn_up" in t.name)
    up.data[77, 2:4] = 0xFF
    with pytest.raises(CheckpointError, match=r"ffn_up.*NaN or infinity"):
        convert(str(source), tmp_path / "store")


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_nvfp4_has_a_scale_for_each_tensor_or_expert(tmp_path, name, monkeypatch):
    model = tiny.make_model(name, **WIDE, num_hidden_layers=1, sliding_window=None)
    add, random = gguf.GGUFWriter.add_tensor, np.random.default_rng(0)
    scales = {}

    def add_with_scales(writer, tensor, data, **options):
        add(writer, tensor, data, **options)
        if options.get("raw_dtype") == Type.NVFP4:
            scales[tensor] = random.uniform(0.3, 0.7, data.shape[:-2] or 1).astype("f")
            add(writer, tensor.replace("weight", "scale"), scales[tensor])
            add(writer, tensor.replace("weight", "input_scale"), np.float32([7]))

    monkeypatch.setattr(gguf.GGUFWriter, "add_tensor", add_with_scales)
    get_type_name = lambda name: "NVFP4" if "ffn_down" in name or "attn_q" in name else "Q8_0"  # noqa: E731
    source, layer = write_gguf(model, tmp_path / "m.gguf", get_type_name), model.model.layers[0]
    down = layer.mlp.down_proj.weight if name == "llama" else layer.mlp.experts.down_proj
    for weight, scale in zip((layer.self_attn.q_proj.weight, down), scales.values(), strict=True):
        weight.data *= torch.tensor(scale)[:, None, None].squeeze(0)
    assert measure_store_kl(model, source, tmp_path / "store") < 0.01
    actual = read_stored_matrices(
        tmp_path / "store", f"layers/0/{'ffn' if name == 'llama' else 'experts'}"
    )
    np.testing.assert_allclose(actual["down"], down.detach().flatten(0, -2), rtol=3e-7)


@pytest.mark.parametrize(("name", "down"), [("llama", "Q6_K"), ("mixtral", "Q4_K")])
def test_gate_and_up_may_differ_in_type(tmp_path, name, down):
    model = tiny.make_model(name, **WIDE, num_hidden_layers=2, sliding_window=None)
    type_names = {"ffn_gate": "Q6_K", "ffn_down": down}
    source = write_gguf(model, tmp_path / "m.gguf", lambda n: type_names.get(n[6:14], "Q4_K"))
    store = tmp_path / "store"
    assert measure_store_kl(model, source, store) < 0.01
    entry = read_manifest(store)["weights"].entries[
        f"layers/0/{'ffn' if name == 'llama' else 'experts'}"
    ]
    actual = {key: matrix.encoding for key, matrix in entry.table.matrices.items()}
    assert actual == {"gate": "Q6_K", "up": "Q4_K", "down": down}
    logits = flashstream.load(store).logits(TOKENS)
    np.testing.assert_array_equal(tiny.load_streamed(store).logits(TOKENS), logits)


def test_wide_down_matrix_is_read_in_several_windows(tmp_path, monkeypatch):
    monkeypatch.setattr("flashstream.checkpoint.table_specs.SLAB_WEIGHTS", 1)
    monkeypatch.setattr("flashstream.checkpoint.formats.tensors._READ_AHEAD_BYTES", 256 * 34 * 20)
    model = tiny.make_model("llama", **WIDE | {"intermediate_size": 1312}, num_hidden_layers=1)
    convert(str(write_gguf(model, tmp_path / "m.gguf", lambda name: "Q8_0")), tmp_path / "store")
    actual = read_stored_matrices(tmp_path / "store", "layers/0/ffn")["down"]
    np.testing.assert_array_equal(actual, model.model.layers[0].mlp.down_proj.weight.detach())


def test_shared_expert_gate_and_up_may_differ_in_type(tmp_path, monkeypatch):
    """Tensors of a safetensors file stand in for those of a GGUF file."""
    type_names = {"shared_expert.gate_proj": "q8", "shared_expert.up_proj": "q6"}

    def get_encoding(tensor):
        return next(
            (type_name for name, type_name in type_names.items() if name in tensor.name), None
        )

    def read_blocks(tensor, rows, columns):
        matrix = Matrix(tensor.encoding, len(rows), len(columns), 1)
        return encode.encode_rows(tensor.read_floats(rows, columns), matrix)

    monkeypatch.setattr(FileTensor, "encoding", property(get_encoding), raising=False)
    monkeypatch.setattr(FileTensor, "read_blocks", read_blocks)
    model = tiny.make_model("qwen3-next", hidden_size=96, shared_expert_intermediate_size=200)
    store = tmp_path / "store"
    assert (
        measure_store_kl(model, tiny.save_checkpoint(model, tmp_path / "model"), store, "none")
        < 0.002
    )
    shared = read_manifest(store)["weights"].entries["layers/0/shared_up"].table
    assert [matrix.encoding for matrix in shared.matrices.values()] == ["q8", "q6"]
    logits = flashstream.load(store).logits(TOKENS)
    np.testing.assert_array_equal(tiny.load_streamed(store).logits(TOKENS), logits)


def test_calibration_of_k_quants_preserves_exact_logits(tmp_path):
    model = tiny.make_model("llama", **WIDE | {"intermediate_size": 1024}, num_hidden_layers=1)
    type_names = {"ffn_gate": "Q5_K", "ffn_down": "Q6_K"}
    source = write_gguf(model, tmp_path / "m.gguf", lambda n: type_names.get(n[6:14], "Q4_K"))
    convert(str(source), store := tmp_path / "store")
    before = flashstream.load(store).logits(TOKENS)
    levels = calibrate(store, token_count=256).info["levels"]
    assert 0 < min(level["kinds"]["prose"]["kl"] for level in levels) < 0.05
    np.testing.assert_array_equal(flashstream.load(store, exact=True).logits(TOKENS), before)


@pytest.mark.parametrize("type_name", DECODED_TYPES)
def test_any_window_decodes_as_in_the_gguf_package(tmp_path, type_name):
    shape = gguf.quant_shape_to_byte_shape((400, 768), Type[type_name])
    blocks = np.random.default_rng(0).integers(0, 256, shape, "B")
    blocks.tofile(tmp_path / "blocks")
    file = WeightFile(tmp_path / "blocks")
    tensor = QuantizedTensor("t", file, (400, 768), type_name, range(400 * shape[1]))
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, Type[type_name])
    for rows, columns in [(range(400), range(768)), (range(3, 4), range(300, 340))]:
        np.testing.assert_array_equal(
            tensor.read_floats(rows, columns), values[np.ix_(rows, columns)]
        )


def test_scales_outside_float16_range_are_preserved(tmp_path):
    """MXFP4 has powers of two that float16 lacks."""
    model = tiny.make_model("llama", **WIDE, num_hidden_layers=1)
    mlp = model.model.layers[0].mlp
    mlp.down_proj.weight.data *= 2.0**24
    source = write_gguf(model, tmp_path / "m.gguf", lambda n: "MXFP4" if "_up" in n else "F32")
    mlp.up_proj.weight.data *= 2.0**-24
    (up,) = (t for t in gguf.GGUFReader(source, "r+").tensors if "ffn_up" in t.name)
    up.data[:, ::17] -= 24
    assert measure_store_kl(model, source, tmp_path / "store") < 0.01


def test_legacy_mixtral_with_one_tensor_per_expert_converts(tmp_path, monkeypatch):
    add_stacked = gguf.GGUFWriter.add_tensor

    def add_per_expert(writer, name, data, **options):
        if "_exps" not in name:
            return add_stacked(writer, name, data, **options)
        for expert, matrix in enumerate(data):
            add_stacked(writer, name.replace("_exps", f".{expert}"), matrix, **options)

    monkeypatch.setattr(gguf.GGUFWriter, "add_tensor", add_per_expert)
    model = tiny.make_model("mixtral", **WIDE, num_hidden_layers=1, sliding_window=None)
    source = write_gguf(model, tmp_path / "m.gguf", lambda name: "Q4_0")
    assert b"blk.0.ffn_gate.5.weight" in source.read_bytes()
    assert measure_store_kl(model, source, tmp_path / "store") < 0.01


@pytest.mark.parametrize(
    ("name", "default_type", "other_type", "encodings"),
    [
        ("llama", "Q4_K", "Q6_K", {"Q4_K", "Q6_K"}),
        ("mixtral", "Q4_K", "MXFP4", {"Q4_K", "MXFP4"}),
        ("llama", "IQ4_XS", "Q5_K", {"IQ4_XS", "Q5_K"}),
        ("llama", "Q2_K", "IQ2_XS", {"Q2_K", "IQ2_XS"}),
    ],
)
def test_split_files_with_mixed_types_convert(tmp_path, name, default_type, other_type, encodings):
    model = tiny.make_model(name, **WIDE, num_hidden_layers=2, sliding_window=None)

    def get_type_name(name):
        return other_type if "attn_v" in name or name.startswith("blk.0.ffn_down") else default_type

    write_gguf(model, tmp_path / "m.gguf", get_type_name, split_max_tensors=9)
    assert len(list(tmp_path.glob("m-*-of-00003.gguf"))) == 3
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert measure_store_kl(model, tmp_path, tmp_path / "store") < 0.01
    entries = read_manifest(tmp_path / "store")["weights"].entries.values()
    actual = {
        m.encoding for entry in entries for m in entry.table.matrices.values() if m.is_quantized
    }
    assert actual == encodings
    logits = flashstream.load(tmp_path / "store").logits(TOKENS)
    np.testing.assert_array_equal(tiny.load_streamed(tmp_path / "store").logits(TOKENS), logits)
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    with pytest.raises(CheckpointError, match=r"m-00002-of-00003\.gguf is missing"):
        convert(str(tmp_path / "m-00003-of-00003.gguf"), tmp_path / "other")


def test_quantized_weights_that_an_adapter_changes_become_q8(tmp_path):
    model = tiny.make_model("llama", **WIDE, num_hidden_layers=1)
    source = write_gguf(model, tmp_path / "m.gguf", lambda name: "Q4_K")
    left, right = torch.randn(256, 2) / 20, torch.randn(2, 512) / 20
    stem, adapter = "base_model.model.model.layers.0.mlp.down_proj", tmp_path / "adapter"
    adapter.mkdir()
    factors = {f"{stem}.lora_A.weight": right, f"{stem}.lora_B.weight": left}
    save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 2}')
    part = convert(str(source), tmp_path / "store", lora=str(adapter))
    assert [m.encoding for m in part.entries["layers/0/ffn"].table.matrices.values()] == [
        "Q4_K",
        "q8",
    ]
    expected = model.model.layers[0].mlp.down_proj.weight.detach() + left @ right
    actual = read_stored_matrices(tmp_path / "store", "layers/0/ffn")["down"]
    assert np.linalg.norm(actual - expected.numpy()) < 0.01 * expected.norm()
