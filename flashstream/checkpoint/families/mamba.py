"""Hybrids of Mamba-2 and attention: Nemotron-H and Granite 4."""

import math
from dataclasses import replace
from typing import ClassVar

from flashstream.architecture import Attention, DenseFfn, Layer, Mamba, Mixer, RoutedFfn
from flashstream.architecture.serialization import FULL_ATTENTION, LINEAR_ATTENTION
from flashstream.checkpoint.families.base import (
    MAX_HEAD_DIM,
    MAX_KERNEL_SIZE,
    MAX_LAYERS,
    ExpertSources,
    FfnSources,
    LayerSources,
    MixerSources,
    ModuleTensors,
)
from flashstream.checkpoint.families.layer_types import read_layer_count, read_layer_mask
from flashstream.checkpoint.families.mixtures import GraniteMoe
from flashstream.checkpoint.families.qwen3_5 import add_recurrence_vectors
from flashstream.checkpoint.families.sigmoid_mixture import SigmoidMixture
from flashstream.checkpoint.settings import Settings
from flashstream.store.layouts import LANES

_LEGACY_LAYER_TYPES = {"mamba": LINEAR_ATTENTION, "attention": FULL_ATTENTION}
_LAYER_TYPES_BY_LETTER = {"M": LINEAR_ATTENTION, "*": FULL_ATTENTION, "E": "moe", "-": "mlp"}
_NO_LIMIT = [0, math.inf], [0, {"__float__": "Infinity"}]  # transformers has written both forms


def _read_mamba(config: Settings, default_head_dim: int) -> Mamba:
    """Read a Mamba-2 mixer from `config`, which has Granite's key names."""
    config.require_value("mamba_proj_bias", False)
    time_step_limit = config.get("time_step_limit", _NO_LIMIT[0])
    config.reject_if(time_step_limit not in _NO_LIMIT, "time_step_limit")
    group_count = config.get_int("mamba_n_groups")
    return Mamba(
        head_count=config.get_multiple("mamba_n_heads", group_count),
        head_dim=config.get_multiple("mamba_d_head", LANES, default=default_head_dim),
        state_size=config.get_multiple("mamba_d_state", LANES, MAX_HEAD_DIM),
        group_count=group_count,
        kernel_size=config.get_int("mamba_d_conv", 4, 2, MAX_KERNEL_SIZE),
    )


def _get_mamba_sources(module: ModuleTensors, mixer: Mamba, has_conv_bias: bool) -> MixerSources:
    add_recurrence_vectors(module, mixer.convolution, mixer.head_count)
    module.add_vector("skip", "D", mixer.head_count)
    module.add_vector("value_norm", "norm.weight", mixer.output_size)
    if has_conv_bias:
        module.add_vector("taps_bias", "conv1d.bias", mixer.convolution.channel_count)
    inputs = module.get_weight("in_proj", mixer.input_size)
    return MixerSources([inputs], module.get_weight("out_proj", column_count=mixer.output_size))


class Granite4(GraniteMoe):
    class_names = ("GraniteMoeHybridForCausalLM",)
    defaults: ClassVar = {"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256}
    aliases: ClassVar = {"layers_block_type": "layer_types"}
    rename_rules: ClassVar = {
        r"shared_mlp\.input_linear": "shared_mlp.gate_up_proj",
        r"shared_mlp\.output_linear": "shared_mlp.down_proj",
    }
    allows_auto_map, bias_settings = True, ("attention_bias",)

    def _read_mixers(self, config: Settings, attention: Attention) -> list[Mixer]:
        config.require_value("hidden_act", "silu")
        self._has_conv_bias = config.get_bool("mamba_conv_bias", True)
        if config.get("position_embedding_type") != "rope":
            attention = replace(attention, rope=None)
        config = config.map_list_values("layer_types", _LEGACY_LAYER_TYPES)
        if not any(mask := read_layer_mask(config, LINEAR_ATTENTION)):
            return [attention] * len(mask)
        inner_size = config.get_int("mamba_expand", 2) * self._read_hidden_size(config)
        head_dim = inner_size // config.get_int("mamba_n_heads")
        mamba = _read_mamba(config.override_keys({"mamba_d_head": None}), head_dim)
        return [mamba if is_linear else attention for is_linear in mask]

    def _read_shared_expert(self, config: Settings) -> DenseFfn:
        return DenseFfn(config.get_int("shared_intermediate_size", 1024))

    def _read_ffns(self, config: Settings) -> list[DenseFfn | RoutedFfn]:
        if config.get_int("num_local_experts", self.default_expert_count, minimum=0):
            return super()._read_ffns(config)
        return [self._read_shared_expert(config)] * read_layer_count(config)

    def _get_mixer(self, module: ModuleTensors, mixer: Mixer) -> MixerSources:
        if not isinstance(mixer, Mamba):
            return super()._get_mixer(module, mixer)
        return _get_mamba_sources(module.get_submodule("mamba"), mixer, self._has_conv_bias)

    def _get_shared_mlp(self, module: ModuleTensors, ffn: DenseFfn) -> FfnSources:
        module = module.get_parent().get_submodule("shared_mlp")
        if "gate_proj.weight" in module:  # the layout of GGUF files
            return self._get_ffn_matrices(module, ffn)
        return self._get_fused_ffn_matrices(module, ffn)

    def _get_ffn(
        self, module: ModuleTensors, ffn: DenseFfn | RoutedFfn
    ) -> FfnSources | ExpertSources:
        if isinstance(ffn, DenseFfn):
            return self._get_shared_mlp(module, ffn)
        shared = self._get_shared_mlp(module, ffn.shared) if ffn.shared else None
        return replace(self._get_experts(module, replace(ffn, shared=None)), shared=shared)


class NemotronH(SigmoidMixture):
    """Each layer has only a mixer, or only an FFN."""

    class_names = ("NemotronHForCausalLM",)
    defaults: ClassVar = {
        "vocab_size": 131072,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "intermediate_size": 21504,
        "rms_norm_eps": 1e-5,
        "hidden_act": "relu2",
        "mamba_d_state": 128,
        "mamba_n_heads": 128,
        "mamba_n_groups": 8,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
    }
    aliases: ClassVar = {
        **SigmoidMixture.aliases,
        "layers_block_type": "layer_types",
        "layer_norm_epsilon": "rms_norm_eps",
        "mlp_hidden_act": "hidden_act",
        "ssm_state_size": "mamba_d_state",
        "mamba_num_heads": "mamba_n_heads",
        "mamba_head_dim": "mamba_d_head",
        "n_groups": "mamba_n_groups",
        "conv_kernel": "mamba_d_conv",
        "use_conv_bias": "mamba_conv_bias",
        "use_bias": "mamba_proj_bias",
        "mamba_dt_limit": "time_step_limit",
    }
    rename_rules: ClassVar = {
        r"^(backbone|model)\.embeddings\.": "embed_tokens.",
        r"\.norm_f\.": ".norm.",
    }
    bias_settings = ()

    def _read_dense_ffn(self, config: Settings) -> DenseFfn:
        return replace(super()._read_dense_ffn(config), gated=False)

    def _read_shared_expert(self, config: Settings) -> DenseFfn:
        neuron_count = config.get_int("moe_shared_expert_intermediate_size", 7688)
        return replace(self._read_expert(config), neuron_count=neuron_count)

    def _read_layers(self, config: Settings) -> list[Layer]:
        config.require_value("mlp_bias", False)
        config.require_value("moe_latent_size", None)
        config.require_value("mamba_hidden_act", "silu")
        self._has_conv_bias = config.get_bool("mamba_conv_bias", True)
        pattern = str(config.get("hybrid_override_pattern", "ME*-"))
        default = [_LAYER_TYPES_BY_LETTER.get(letter, letter) for letter in pattern]
        config = config.override_keys({"layer_types": config.get("layer_types", default)})
        config = config.map_list_values("layer_types", _LEGACY_LAYER_TYPES)
        types = config.get("layer_types")
        config.reject_if(not isinstance(types, list) or len(types) > MAX_LAYERS, "layer_types")
        layers = {
            LINEAR_ATTENTION: Layer(_read_mamba(config, 64), None),
            FULL_ATTENTION: Layer(replace(self._read_attention(config), rope=None), None),
            "mlp": Layer(None, self._read_dense_ffn(config)),
            "moe": Layer(None, self._read_routed_ffn(config) if "moe" in types else None),
        }
        return [layers[name] for name in config.get_per_layer("layer_types", types, [*layers])]

    def _read_mtp_layer(self, config: Settings) -> None:
        """Return None: this family's MTP module has two layers, which is not supported."""

    def _add_layer(self, module: ModuleTensors, layer: Layer, sources: LayerSources) -> None:
        module.add_norm("ffn_norm" if layer.ffn else "attention_norm", "norm")
        module = module.get_submodule("mixer")
        if layer.ffn:
            sources.ffn = self._get_ffn(module, layer.ffn)
        elif isinstance(layer.mixer, Mamba):
            sources.mixer = _get_mamba_sources(module, layer.mixer, self._has_conv_bias)
        elif isinstance(layer.mixer, Attention):
            sources.mixer = self._get_attention(module, layer.mixer)
