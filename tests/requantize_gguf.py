"""Quantise an f32 GGUF with llama.cpp's own gguf package, which is newer than the installed one.

Arguments: the llama.cpp directory, the f32 file, and names of types. For each type it writes
TYPE.gguf beside that file, and TYPE-decoded.gguf with the values that the package decodes.
"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, f"{sys.argv[1]}/gguf-py")

import gguf


def encode_tensor(name, values, tensor_type):
    """Return {name: (data, type)}, and the decoded values."""
    if tensor_type.name != "F8_E4M3":
        data = gguf.quantize(values, tensor_type)
        return {name: (data, tensor_type)}, gguf.dequantize(data, tensor_type)
    # A scale for each row of the down matrices, and for each other matrix or expert.
    scales = np.abs(values).max(-1 if "down" in name else (-2, -1), keepdims=True) / 448
    # The package cannot encode FP8, so the codes are random, NaN's excepted.
    random = np.random.default_rng(list(name.encode()))
    data = random.choice(np.uint8([*range(127), *range(128, 255)]), values.shape)
    scale_tensor = np.atleast_1d(scales.squeeze()), None
    tensors = {name: (data, tensor_type), name.replace(".weight", ".scale"): scale_tensor}
    return tensors, gguf.dequantize(data, tensor_type) * scales


def write_file(path, reader, tensors):
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for name, (data, tensor_type) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(source, type_names):
    reader = gguf.GGUFReader(source)
    for type_name in type_names:
        encoded = {tensor.name: (tensor.data, None) for tensor in reader.tensors}
        decoded = dict(encoded)
        for name, (values, _) in decoded.items():
            if values.ndim > 1 and "gate_inp" not in name:
                tensors, values = encode_tensor(name, values, gguf.GGMLQuantizationType[type_name])
                encoded |= tensors
                decoded[name] = values, None
        write_file(source.with_name(f"{type_name}.gguf"), reader, encoded)
        write_file(source.with_name(f"{type_name}-decoded.gguf"), reader, decoded)


main(Path(sys.argv[2]), sys.argv[3:])
