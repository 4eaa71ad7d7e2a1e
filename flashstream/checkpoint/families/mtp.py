"""Tensor names of the multi-token prediction (MTP) layer."""

import re

_MODULE_NAMES = {
    "fc": "eh_proj",
    "fc_embedding": "e_proj",
    "fc_hidden": "h_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}
_MTP_PREFIX = re.compile(r"(?:model\.)?mtp\.(?:(?:layers\.)?0\.)?(?!\d|layers\.)(\w+)(.*)")
# In config.json.
LAYER_COUNT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")


def rename_as_layer(name: str, index: int) -> str:
    """Rename a tensor of the first `mtp` module to one of layer `index`. Keep any other `name`."""
    match = _MTP_PREFIX.fullmatch(name)
    return f"layers.{index}.{_MODULE_NAMES.get(match[1], match[1])}{match[2]}" if match else name
