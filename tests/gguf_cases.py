"""A tiny model of each family that has GGUF files, saved as llama.cpp's converter expects it."""

import json
import re
from dataclasses import dataclass, field

import tiny
import torch
from safetensors.torch import load, save_file
from tiny_mtp import make_mtp, save_with_mtp

_YARN = tiny.MODELS["qwen3"][1]["rope_parameters"]
_V4_YARN = {name: value for name, value in _YARN.items() if name != "rope_theta"}
_MINISTRAL_YARN = tiny.MODELS["ministral3"][1]["rope_parameters"]
_SIGMOID = {"scoring_func": "sigmoid"}
_FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass
class Case:
    architecture: str  # llama.cpp's
    model_name: str  # in tiny_configs.py
    changes: dict = field(default_factory=dict)  # without which no GGUF file could hold the model
    # Settings that published configs have, and that transformers omits or spells differently.
    published: dict = field(default_factory=dict)
    has_mtp: bool = False


def _make_qwen4_case(model_name, changes, class_name):
    layer_types = ["linear_attention", "full_attention"] * 2
    published = {"layer_types": layer_types, "architectures": [class_name]}
    return Case("qwen4exp", model_name, changes, published, has_mtp=True)


_NEMOTRON_EXPERT_SETTINGS = ("num_experts_per_tok", "n_routed_experts")
_FOUR_LAYERS = {"num_hidden_layers": 4}  # transformers models its MTP layer on the last
_GRANITE4_LAYERS = {"layer_types": ["mamba", "attention", "mamba"]}
CASES = {
    "llama": Case("llama", "llama-biased"),
    "llama3": Case("llama", "llama-wide", {"hidden_size": 96}),
    "mistral": Case("llama", "mistral", {"sliding_window": None}),
    "mixtral": Case("llama", "mixtral", {"sliding_window": None}),
    "arcee": Case("arcee", "arcee"),
    "phi3": Case("phi3", "phi3"),
    "olmoe": Case("olmoe", "olmoe"),
    "gpt-oss": Case("gpt-oss", "gpt-oss"),
    "granite": Case("granite", "granite"),
    "granitemoe": Case("granitemoe", "granitemoe"),
    "granite4": Case("granitehybrid", "granite4", published=_GRANITE4_LAYERS),
    "granite4-dense": Case(
        "granitehybrid",
        "granite4-dense",
        {"intermediate_size": 96, "position_embedding_type": "nope"},
        _GRANITE4_LAYERS,
    ),
    "ministral3": Case(
        "mistral3",
        "ministral3",
        {"rope_parameters": {**_MINISTRAL_YARN, "mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "qwen2": Case("qwen2", "qwen2", {"use_sliding_window": False}),
    "qwen3": Case("qwen3", "qwen3", {"rope_parameters": {**_YARN, "truncate": False}}),
    "qwen3-moe": Case("qwen3moe", "qwen3-moe"),
    "qwen3-next": Case("qwen3next", "qwen3-next", _FOUR_LAYERS, has_mtp=True),
    "qwen3.5": Case("qwen35", "qwen3.5", _FOUR_LAYERS, has_mtp=True),
    "qwen3.5-moe": Case("qwen35moe", "qwen3.5-moe", _FOUR_LAYERS, has_mtp=True),
    # The pinned converter knows Qwen4 only by this class name.
    "qwen4": _make_qwen4_case("qwen4", {"output_gate_type": "sigmoid"}, "Qwen4ExpForCausalLM"),
    "qwen4-moe": _make_qwen4_case("qwen4-moe", {}, "Qwen4ExpForCausalLM"),
    "gemma3": Case(
        "gemma3",
        "gemma3",
        {"query_pre_attn_scalar": 24, "sliding_window_pattern": 6, "num_hidden_layers": 6},
    ),
    "gemma4-moe": Case("gemma4", "gemma4-moe"),
    "gemma4-e": Case("gemma4", "gemma4-e"),
    "gemma4-unified": Case("gemma4", "gemma4-unified"),
    "muse-glimmer": Case("muse-glimmer", "muse-glimmer"),
    "deepseek-v3": Case(
        "deepseek2",
        "deepseek-v3",
        {"rope_parameters": {**_YARN, "mscale": 0.7, "mscale_all_dim": 0.7}},
        _SIGMOID,
    ),
    "moonlight": Case("deepseek2", "moonlight", {"rope_interleave": True}, _SIGMOID),
    "kimi-k2.5": Case(
        "deepseek2",
        "kimi-k2.5",
        published={**_SIGMOID, "architectures": ["KimiK25ForConditionalGeneration"]},
    ),
    "deepseek-v3.2": Case("deepseek32", "deepseek-v3.2", published=_SIGMOID, has_mtp=True),
    "deepseek-v4": Case(
        "deepseek4",
        "deepseek-v4",
        {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}},
        {"compress_ratios": [0, 4, 128], "num_hash_layers": 2, "rope_scaling": _V4_YARN},
    ),
    "glm4-moe": Case("glm4moe", "glm4-moe", has_mtp=True),
    "glm4-moe-lite": Case("deepseek2", "glm4-moe-lite", published=_SIGMOID, has_mtp=True),
    "glm5": Case("glm-dsa", "glm5", published=_SIGMOID, has_mtp=True),
    "nemotron-h": Case(
        "nemotron_h",
        "nemotron-h",
        {"hybrid_override_pattern": "M-*-M-"},
        {"hybrid_override_pattern": "M-*-M-", **dict.fromkeys(_NEMOTRON_EXPERT_SETTINGS)},
    ),
    "nemotron-h-moe": Case("nemotron_h_moe", "nemotron-h", {"hybrid_override_pattern": "ME*EME"}),
    "lfm2": Case("lfm2", "lfm2"),
    "lfm2-moe": Case("lfm2moe", "lfm2-moe"),
}


def pack_deepseek_v4(key, weight):
    """Return a weight's values, and its tensors as DeepSeek publishes them: experts in FP4."""
    name = key.removeprefix("model.").replace("attn.norm.", "attn.kv_norm.")
    name = name.replace("embed_tokens.", "embed.").replace("hc_head.hc_", "hc_head_")
    if not re.search(r"\.experts\.\d", name):
        return weight, {name: weight}
    codes = torch.randint(16, weight.shape, dtype=torch.uint8)
    scales = 2.0 ** torch.randint(-8, -6, (len(weight), weight.shape[1] // 32))
    pairs = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8)
    scale_name = name.removesuffix("weight") + "scale"
    values = _FP4_VALUES[codes.long()] * scales.repeat_interleave(32, 1)
    return values, {name: pairs, scale_name: scales.to(torch.float8_e8m0fnu)}


def repack_checkpoint(directory, pack):
    """Rewrite the weights with `pack`, and return transformers' model of their new values."""
    path, values, packed = directory / "model.safetensors", {}, {}
    for key, weight in load(path.read_bytes()).items():
        values[key], tensors = pack(key, weight) or (weight, {key: weight})
        packed |= tensors
    save_file(values, path, {"format": "pt"})
    model = tiny.load_reference(directory)
    save_file(packed, path)
    return model


def update_config(directory, settings):
    """A value of None removes its setting."""
    config = json.loads((path := directory / "config.json").read_text()) | settings
    removed_names = {name for name, value in settings.items() if value is None}
    path.write_text(json.dumps({k: v for k, v in config.items() if k not in removed_names}))


def make_case(name, **changes):
    """Return transformers' model, and its MTP layer or None."""
    case = CASES[name]
    model = tiny.make_model(case.model_name, **case.changes | changes)
    return model, make_mtp(model) if case.has_mtp else None


def save_case(name, directory, **changes):
    """Save the case `name`, and return transformers' model of the saved values."""
    case, (model, mtp) = CASES[name], make_case(name, **changes)
    if mtp:
        save_with_mtp(model, mtp, directory)
        update_config(directory, {"num_nextn_predict_layers": 1})
    else:
        tiny.save_checkpoint(model, directory)
    if case.architecture == "deepseek4":
        model = repack_checkpoint(directory, pack_deepseek_v4)
    if case.model_name == "kimi-k2.5":  # save_pretrained renames the layers, as in the encoder
        repack_checkpoint(directory, lambda k, w: (w, {k.replace(".blocks.", ".layers."): w}))
    update_config(directory, case.published)
    return model
