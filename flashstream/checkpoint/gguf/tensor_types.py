"""ggml's tensor types, with those that the gguf package lacks."""

from typing import NamedTuple

from gguf import GGML_QUANT_SIZES, LlamaFileType

from flashstream.errors import CheckpointError


class TensorType(NamedTuple):
    type_id: int
    name: str
    block_weights: int
    block_bytes: int


_TYPES = [
    *(TensorType(int(member), member.name, *sizes) for member, sizes in GGML_QUANT_SIZES.items()),
    TensorType(42, "Q2_0", 64, 18),
    TensorType(43, "F8_E4M3", 1, 1),
]
_TYPES_BY_ID = {tensor_type.type_id: tensor_type for tensor_type in _TYPES}
TYPES_BY_NAME = {tensor_type.name: tensor_type for tensor_type in _TYPES}
_UNSUPPORTED_NAMES = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 143: "PTQ1_0"}
FILE_TYPE_NAMES = {  # by `general.file_type`
    **{int(member): member.name.removeprefix("MOSTLY_") for member in LlamaFileType},
    41: "Q2_0",
    42: "F8_E4M3",
}


def get_tensor_type(type_id: int, tensor_description: str) -> TensorType:
    if type_id not in _TYPES_BY_ID:
        name = f" ({_UNSUPPORTED_NAMES[type_id]})" if type_id in _UNSUPPORTED_NAMES else ""
        raise CheckpointError(
            f"{tensor_description} has the ggml type {type_id}{name}, which is not supported; use "
            "another quantisation of this model, such as Q4_K_M"
        )
    return _TYPES_BY_ID[type_id]
