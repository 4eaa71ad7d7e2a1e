"""One adapter for each model family: it reads the config and finds the tensors."""

from typing import Any

from flashstream.architecture import Architecture, Attention
from flashstream.checkpoint.families import (
    classic,
    deepseek,
    deepseek4,
    dense,
    gemma,
    gemma4,
    glm,
    gpt_oss,
    lfm2,
    llama,
    mamba,
    mistral3,
    mixtures,
    muse,
    qwen3_5,
    qwen4,
    sparse,
)
from flashstream.checkpoint.families.base import Family
from flashstream.checkpoint.settings import Settings, read_quantization
from flashstream.errors import CheckpointError

MAX_WEIGHTS, MAX_TOTAL_EXPERTS = 4e12, 1 << 16
# Model types with a `text_config`, whose own type is usually theirs plus "_text".
MULTIMODAL = (
    *("gemma3", "gemma4", "gemma4_unified", "muse_glimmer"),
    *("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_exp", "qwen4_moe"),
)
# Model types whose text model is of another family: its possible types, the default first.
WRAPPERS = {"kimi_k25": ("deepseek_v3", "kimi_k2"), "mistral3": ("mistral", "ministral3")}
# transformers applies these keys in every family.
_UNSUPPORTED_KEYS = (
    "per_layer_config",
    "configuration_files",
    "attention_chunk_size",
    "kv_sharing_modes",
)
FAMILIES: dict[str, type[Family]] = {
    "arcee": dense.Arcee,
    "bamboo": sparse.Bamboo,
    "deepseek_v3": deepseek.DeepseekV3,
    "deepseek_v32": glm.DeepseekV32,
    "deepseek_v4": deepseek4.DeepseekV4,
    "gemma3": gemma.Gemma3,
    "gemma4": gemma4.Gemma4,
    "gemma4_unified": gemma4.Gemma4Unified,
    "glm4_moe": glm.Glm4Moe,
    "glm4_moe_lite": glm.Glm4MoeLite,
    "glm_moe_dsa": glm.Glm5,
    "gpt2": classic.Gpt2,
    "gpt_oss": gpt_oss.GptOss,
    "granite": dense.Granite,
    "granitemoe": mixtures.GraniteMoe,
    "granitemoehybrid": mamba.Granite4,
    "kimi_k2": deepseek.DeepseekV3,
    "kimi_k25": deepseek.DeepseekV3,
    "lfm2": lfm2.Lfm2,
    "lfm2_moe": lfm2.Lfm2Moe,
    "llama": llama.Llama,
    "ministral3": mistral3.Ministral3,
    "mistral": dense.Mistral,
    "mistral3": dense.Mistral,
    "mixtral": mixtures.Mixtral,
    "muse_glimmer": muse.MuseGlimmer,
    "nemotron_h": mamba.NemotronH,
    "olmoe": mixtures.Olmoe,
    "opt": classic.Opt,
    "phi3": dense.Phi3,
    "qwen2": dense.Qwen2,
    "qwen3": dense.Qwen3,
    "qwen3_5": qwen3_5.Qwen35,
    "qwen3_5_moe": qwen3_5.Qwen35Moe,
    "qwen3_moe": mixtures.Qwen3Moe,
    "qwen3_next": qwen3_5.Qwen3Next,
    "qwen4": qwen4.Qwen4,
    "qwen4_exp": qwen4.Qwen4Moe,
    "qwen4_moe": qwen4.Qwen4Moe,
    "sparsellama": sparse.ProSparse,
}
FAMILIES |= {f"{kind}_text": FAMILIES[kind] for kind in MULTIMODAL}


def _check_common_settings(config: Settings, adapter: type[Family]) -> None:
    config.reject_if(not config.get("is_causal", "is_causal" not in config.null_keys), "is_causal")
    for key in _UNSUPPORTED_KEYS:
        config.reject_if(config.get(key) and key not in adapter.supported_keys, key)


def _check_size_limits(model: Architecture, origin: str) -> None:
    routed = model.routed_ffns.values()
    expert_count = sum(ffn.router.expert_count for ffn in routed)
    neuron_count = sum(ffn.router.expert_count * ffn.expert.neuron_count for ffn in routed)
    neuron_count += sum(ffn.neuron_count for ffn in model.dense_ffns.values())
    mixers = (layer.mixer for layer in model.layers if layer.mixer)
    mixer_row_count = sum(mixer.input_size + mixer.output_size for mixer in mixers)
    weight_count = model.hidden_size * (3 * neuron_count + mixer_row_count + model.vocab_size)
    if weight_count > MAX_WEIGHTS or expert_count > MAX_TOTAL_EXPERTS:
        raise CheckpointError(
            f"{origin} claims about {weight_count:.2g} weights and {expert_count:,} experts; "
            f"the limits are {MAX_WEIGHTS:.0g} and {MAX_TOTAL_EXPERTS:,}"
        )


def create_family(values: dict[str, Any], origin: str = "config.json") -> Family:
    """Create the adapter for the config `values`, or raise CheckpointError naming the bad key."""
    config, model_type = Settings(values, origin), str(values.get("model_type"))
    if not (adapter := FAMILIES.get(model_type)):
        raise CheckpointError(
            f"{origin}: model_type {model_type!r:.80} ({values.get('architectures')!r:.200}) is "
            f"not supported. Supported: {', '.join(FAMILIES)}. Code in a checkpoint is never run."
        )
    if text_types := WRAPPERS.get(model_type):
        text_config = config.get_section("text_config")
        text_type = text_config.get("model_type", text_types[0])
        text_config.reject_if(text_type not in text_types, "model_type")
        adapter = FAMILIES[text_type]
    accepted = ([], *([name] for name in adapter.class_names))
    config.reject_if(config.get("architectures", []) not in accepted, "architectures")
    read_quantization(values)
    if "AutoModelForCausalLM" in config.get_section("auto_map") and not adapter.allows_auto_map:
        raise CheckpointError(f"{origin}: auto_map needs the checkpoint's code, which is never run")
    _check_common_settings(config, adapter)
    if model_type in (*MULTIMODAL, *WRAPPERS) and config.get_section("text_config").values:
        _check_common_settings(config.get_section("text_config"), adapter)
        inherited_keys = (key for key in ("model_type", "tie_word_embeddings") if key in config)
        values = values["text_config"] | {key: values[key] for key in inherited_keys}
    aliased = {key: values[alias] for alias, key in adapter.aliases.items() if alias in values}
    family = adapter(Settings(adapter.defaults | values | aliased, origin))
    mixers = family.architecture.distinct_mixers
    if not any(isinstance(mixer, Attention) or mixer.cache_specs for mixer in mixers):
        raise CheckpointError(f"{origin}: layer_types has no attention layer")
    _check_size_limits(family.architecture, origin)
    return family
