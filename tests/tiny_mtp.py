"""Layers for multi-token prediction (MTP), which transformers does not save with a model."""

import numpy as np
import tiny
import torch
from safetensors.torch import load, save_file
from transformers.modeling_layers import MtpModel

from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span

_TOKENS = tiny.make_tokens(60)
# From transformers' names for the layer's parts to those of published checkpoints.
_QWEN_NAMES = {
    "mtp_block": "mtp.layers.0",
    "eh_proj": "mtp.fc",
    "e_proj": "mtp.fc_embedding",
    "h_proj": "mtp.fc_hidden",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "post_norm": "mtp.norm",
    "hyper_connection_mixer": "mtp.hyper_connection_mixer",
}
_DEEPSEEK_NAMES = {
    "mtp_block": "model.layers.{}",
    "post_norm": "model.layers.{}.shared_head.norm",
    **{name: f"model.layers.{{}}.{name}" for name in ("eh_proj", "enorm", "hnorm")},
}


def make_mtp(model):
    config = model.config
    config.num_mtp_layers = 1
    config.mtp_layer_types = getattr(config, "layer_types", ["full_attention"] * 2)[1:2]
    config.mtp_mlp_layer_types = ["sparse"]
    mtp = MtpModel(model, 1).eval()
    if config.model_type == "glm_moe_dsa":  # its layers also return the indexer's selection
        mtp.layers[0].mtp_block.register_forward_hook(lambda module, inputs, outputs: outputs[0])
    mtp.layers.config = config
    tiny.randomize_weights(mtp.layers)
    return mtp


def align_with_embeddings(model, mtp):
    """Make `model` and `mtp` depend mostly on the last token's embedding, so they often agree."""
    layer, hidden_size = mtp.layers[0], model.config.hidden_size
    for name, weight in (*model.named_parameters(), *layer.named_parameters()):
        if name.endswith(("o_proj.weight", "out_proj.weight")) or "down_proj" in name:
            weight *= 0.01
    layer.eh_proj.weight[:] = torch.eye(hidden_size, 2 * hidden_size) * 0.13
    layer.enorm.weight[:] = float(model.config.model_type != "qwen3_5_text")
    layer.post_norm.weight[:] = model.model.norm.weight


def _unstack_experts(weights):
    """Yield each name and tensor, with a matrix for each expert as published checkpoints have."""
    for key, tensor in weights.items():
        module, _, name = key.rpartition(".")
        if not module.endswith(".experts"):
            yield key, tensor
            continue
        part_names = name.removesuffix("_proj").split("_")
        for expert, matrix in enumerate(tensor):
            for part_name, part in zip(part_names, matrix.chunk(len(part_names)), strict=True):
                yield f"{module}.{expert}.{part_name}_proj.weight", part


def save_with_mtp(model, mtp, directory):
    weights_path = tiny.save_checkpoint(model, directory) / "model.safetensors"
    tensors = load(weights_path.read_bytes())  # Windows cannot replace a file that is mapped
    names = _QWEN_NAMES if model.config.model_type.startswith("qwen") else _DEEPSEEK_NAMES
    for key, tensor in _unstack_experts(mtp.layers[0].state_dict()):
        part, suffix = key.split(".", 1)
        prefix = names[part].format(model.config.num_hidden_layers)
        tensors[f"{prefix}.{suffix}"] = tensor.clone()
    save_file(tensors, weights_path, {"format": "pt"})
    return directory


def measure_mtp_kl(reference, mtp, model):
    """Return the mean KL divergence of `model`'s MTP logits from transformers'."""
    tokens, states = torch.tensor([_TOKENS]), []
    has_streams = reference.config.model_type.startswith("qwen4")
    last_module = reference.model.layers[-1] if has_streams else reference.model.norm
    with torch.no_grad(), last_module.register_forward_hook(lambda *call: states.append(call[-1])):
        reference(tokens)
        previous = torch.nn.functional.pad(states[0], (0, 0, 1, -1))
        outputs = mtp.forward_layer(0, previous, torch.arange(60)[None], None, input_ids=tokens)
        expected = reference.lm_head(outputs)[0].numpy()

    decoder, kv, logits = model.decoder, KvCache(model.decoder.pools), []
    decoder.forward([Span(kv, 0, _TOKENS[:20]), Span(kv, 20, _TOKENS[20:50])], 0)
    for position in range(50, 60):
        hidden = kv.hidden_states[position - 1, _TOKENS[position - 1]]
        span = Span(kv, position, _TOKENS[position : position + 1])
        logits.append(decoder.forward_mtp([span], [hidden], 1)[0][0].copy())
        decoder.forward([span], 1)
    return tiny.compute_mean_kl(expected[50:], np.array(logits))
