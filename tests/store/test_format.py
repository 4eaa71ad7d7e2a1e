"""Decode stores as docs/store-format.md specifies, with only zarr-python and NumPy."""

import gguf
import numpy as np
import pytest
import zarr
from safetensors.torch import load_file


def decode_row(chunk, matrix, index):
    groups, size = -(-matrix["length"] // 32), 34 if matrix["encoding"] == "q8" else 18
    blocks = chunk[matrix["offset"] + index * groups * size :][: groups * size].reshape(-1, size)
    codes = decode_levels(blocks[:, 2:].reshape(groups, -1, 4), matrix, 2).reshape(groups, 32)
    return (codes * blocks[:, :2].view("<f2").astype(np.float32)).ravel()[: matrix["length"]]


def decode_levels(raw, matrix, halves_axis):
    if matrix["encoding"] == "q8":
        return raw.view(np.int8)
    return np.array(matrix["levels"])[np.stack([raw & 15, raw >> 4], halves_axis)]


def decode_column(chunk, scales, matrix):
    padded = -(-matrix["length"] // 128) * 128
    raw = chunk[matrix["offset"] :][: padded // (1 if matrix["encoding"] == "q8" else 2)]
    codes = decode_levels(raw.reshape(-1, 64), matrix, 1).ravel()
    return (codes * scales[: 2 * padded].view("<f2").astype(np.float32))[: matrix["length"]]


def open_table(root, name):
    group = zarr.open_group(root, mode="r")
    entry = group.attrs["flashstream"]["parts"]["weights"]["entries"][name]
    return group[entry["path"]], entry["table"]["matrices"]


@pytest.mark.parametrize(("quant", "tolerance"), [("q8", 0.01), ("q4", 0.1)])
@pytest.mark.parametrize("neuron", [0, 33, 299])
def test_zarr_python_reads_a_neuron(checkpoint, store, quant, tolerance, neuron):
    root = store("llama-wide", quant)
    array, matrices = open_table(root, "layers/1/ffn")
    assert (array.shape[0], array.chunks[0]) == (300, 1)
    scales = open_table(root, "layers/1/ffn_scales")[0][neuron // 32]
    chunk, source = array[neuron], load_file(checkpoint("llama-wide") / "model.safetensors")
    actual = {
        "gate": decode_row(chunk, matrices["up"], 0),
        "up": decode_row(chunk, matrices["up"], 1),
        "down": decode_column(chunk, scales, matrices["down"]),
    }
    for name, values in actual.items():
        weight = source[f"model.layers.1.mlp.{name}_proj.weight"].float().numpy()
        expected = weight[:, neuron] if name == "down" else weight[neuron]
        assert np.linalg.norm(values - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.filterwarnings("error")
def test_zarr_python_reads_every_array(store):
    members = zarr.open_group(store("granitemoe"), mode="r").members(max_depth=None)
    arrays = [member for _, member in members if isinstance(member, zarr.Array)]
    assert len(arrays) == 3 * 4 + 3
    for array in arrays:
        assert (array.shape[1] + 4) % 512 == 0
        assert array[:].any()


def test_gguf_package_decodes_expert_bands(checkpoint, store):
    array, matrices = open_table(store("granitemoe", intermediate_size=48), "layers/1/experts")
    assert (array.shape[1] + 4) % 4096 == 0
    up = matrices["up"]
    assert (up["encoding"], up["order"]) == ("q8", "bands")
    rows, groups = up["per_chunk"], -(-up["length"] // 32)
    bands = array[3][up["offset"] :][: rows * groups * 34].reshape(rows // 16, groups, -1)
    scales = bands[:, :, :32].reshape(-1, groups, 16, 2).swapaxes(1, 2)
    codes = bands[:, :, 32:].reshape(-1, groups, 8, 16, 4).transpose(0, 3, 1, 2, 4)
    plain = np.concatenate([scales, codes.reshape(-1, 16, groups, 32)], 3).reshape(rows, -1)
    values = gguf.dequantize(plain, gguf.GGMLQuantizationType.Q8_0)[:, : up["length"]]
    source = load_file(checkpoint("granitemoe", intermediate_size=48) / "model.safetensors")
    expected = source["model.layers.1.block_sparse_moe.input_linear.weight"][3].float().numpy()
    values = np.vstack([values[::2], values[1::2]])  # gate and up rows alternate
    assert np.linalg.norm(values - expected) < 0.01 * np.linalg.norm(expected)
