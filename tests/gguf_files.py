"""GGUF files from llama.cpp's converter, and an editor for them."""

import atexit
import copy
import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import converter_source
import gguf
import numpy as np
import pytest
import tiny
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType

import flashstream
from flashstream.checkpoint.convert import convert
from flashstream.store.encodings import GGUF_ENCODINGS
from flashstream.store.random_blocks import make_random_blocks as make_blocks

TOKENS = tiny.make_tokens(40)
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
_converted_files = {}


@functools.cache
def _start_worker():
    """Return None if the converter cannot be downloaded. CI downloads it before the tests."""
    try:
        converter_directory = converter_source.get_converter_directory()
    except subprocess.CalledProcessError:
        return None
    script = Path(__file__).with_name("converter_worker.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    worker = subprocess.Popen([sys.executable, "-P", script, converter_directory], **pipes)
    atexit.register(worker.communicate)
    return worker


def run_converter(checkpoint_directory, path, *options):
    """`options` are those of convert_hf_to_gguf.py. The default output type is f32."""
    if not (worker := _start_worker()):
        pytest.skip("pip could not download llama-cpp-python, which has llama.cpp's converter")
    arguments = [checkpoint_directory, "--outfile", path, "--outtype", "f32", *options]
    print(json.dumps(list(map(str, arguments))), file=worker.stdin, flush=True)
    error_message = json.loads(worker.stdout.readline())
    assert not error_message, error_message
    return path


class GgufFile:
    """A file's keys and tensors in memory. The keys lack their architecture's prefix."""

    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        self.architecture = reader.fields["general.architecture"].contents()
        self.keys, self._key_types = {}, {}
        for full_name, field in reader.fields.items():
            if not full_name.startswith(("GGUF.", "general.architecture", "general.file_type")):
                name = full_name.removeprefix(f"{self.architecture}.")
                self.keys[name], self._key_types[name] = field.contents(), field.types
        self.tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
        self.types = {tensor.name: tensor.tensor_type for tensor in reader.tensors}

    def write(self, path, **writer_options):
        """Omit keys whose value is None. A key in another namespace starts with a slash."""
        writer = gguf.GGUFWriter(path, self.architecture, **writer_options)
        for name, value in self.keys.items():
            if value is None:
                continue
            is_global = name.startswith(("/", "general.", "tokenizer."))
            full_name = name.lstrip("/") if is_global else f"{self.architecture}.{name}"
            types = self._key_types.get(name, [None])
            if (types[0] == GGUFValueType.ARRAY) != isinstance(value, list) or not types[0]:
                types = [GGUFValueType.get_type(value)]
            writer.add_key_value(full_name, value, *types)
        for name, data in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=self.types.get(name))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def quantize(self, model, get_type_name):
        """Re-encode the f32 matrices, and set `model`'s weights to the values that they decode to.

        A row is found in the model by its values, wherever the converter has moved it.
        """
        matrices = (
            weight.detach().flatten(0, -2) for weight in model.parameters() if weight.ndim > 1
        )
        model_rows = {row.tobytes(): row for matrix in matrices for row in matrix.numpy()}
        for seed, (name, original) in enumerate(self.tensors.items()):
            if (
                original.ndim == 1
                or "gate_inp" in name
                or (type_name := get_type_name(name)) == "F32"
            ):
                continue
            if type_name in ("F16", "BF16"):
                data = gguf.quantize(original, Type[type_name])
                values = gguf.dequantize(data, Type[type_name])
            else:
                data, values = make_random_blocks(
                    type_name, original.shape, float(original.std()), seed
                )
            for index in np.ndindex(original.shape[:-1]):
                model_rows[original[index].tobytes()][:] = values[index]
            self.tensors[name], self.types[name] = data, Type[type_name]


def make_random_blocks(type_name, shape, std, seed=0):
    """Return random blocks and their values. The gguf package cannot encode K and I quants."""
    row_count, random = np.prod(shape[:-1]), np.random.default_rng(seed)
    blocks = make_blocks(GGUF_ENCODINGS[type_name].block_format, row_count, shape[-1], random, std)
    return blocks.reshape(*shape[:-1], -1), gguf.dequantize(blocks, Type[type_name]).reshape(shape)


def convert_model(model):
    """Return a `GgufFile` of the converter's output for `model`, which is cached by content."""
    weights = (tensor.flatten().view(torch.uint8).numpy() for tensor in model.state_dict().values())
    key = model.config.to_json_string(), hash(b"".join(weights))
    if key not in _converted_files:
        with tempfile.TemporaryDirectory() as directory:
            source = tiny.save_checkpoint(model, Path(directory, "model"))
            _converted_files[key] = GgufFile(run_converter(source, Path(directory, "m.gguf")))
    return copy.deepcopy(_converted_files[key])


def write_gguf(
    model, path, get_type_name=lambda name: "F32", extra_tensors=(), header=(), **options
):
    """Convert and quantise `model`, and add `extra_tensors` and the keys `header`."""
    file = convert_model(model)
    file.tensors = dict(sorted(file.tensors.items()))
    file.quantize(model, get_type_name)
    file.keys.update(header)
    file.tensors |= {name: np.float32(values) for name, values in extra_tensors}
    return file.write(path, **options)


def measure_store_kl(model, source, store, quant="q8"):
    convert(str(source), store, quant)
    expected = tiny.compute_logits(model, TOKENS)
    return tiny.compute_mean_kl(expected, flashstream.load(store).logits(TOKENS))
