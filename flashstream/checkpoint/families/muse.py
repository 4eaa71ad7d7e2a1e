"""Muse-Glimmer: gated attention, with RoPE only in the sliding layers."""

from dataclasses import replace
from typing import ClassVar

from flashstream.architecture import Architecture, Attention
from flashstream.architecture.serialization import SLIDING_ATTENTION
from flashstream.checkpoint.families.base import ModuleTensors
from flashstream.checkpoint.families.gemma import Gemma3
from flashstream.checkpoint.families.layer_types import (
    apply_windows,
    read_layer_count,
    read_layer_mask,
)
from flashstream.checkpoint.families.llama import Llama
from flashstream.checkpoint.formats.derived_tensors import make_constant
from flashstream.checkpoint.formats.tensors import TensorView
from flashstream.checkpoint.settings import Settings


class MuseGlimmer(Llama):
    class_names = ("MuseGlimmerForConditionalGeneration",)
    defaults: ClassVar = {
        "vocab_size": 202048,
        "hidden_size": 6656,
        "intermediate_size": 19968,
        "num_hidden_layers": 52,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "sliding_window": 2048,
    }
    aliases: ClassVar = {"hidden_activation": "hidden_act"}
    norm_names, norm_offset, allows_auto_map, bias_settings = Gemma3.norm_names, 1.0, True, ()

    def _read_architecture(self, config: Settings) -> Architecture:
        config.require_value("attention_bias", False)
        model = super()._read_architecture(config)
        return replace(
            model,
            norm=replace(model.norm, output_epsilon=config.get_float("post_norm_eps", 1e-8)),
            logit_scale=config.get_float("output_multiplier", 26**-0.5),
            logit_cap=config.get_float("final_logit_softcapping", 20),
        )

    def _read_mixers(self, config: Settings, attention: Attention) -> list[Attention]:
        default = [index % 4 > 0 for index in reversed(range(read_layer_count(config)))]
        mask = read_layer_mask(config, SLIDING_ATTENTION) if "layer_types" in config else default
        thetas = config.get_per_layer("layer_rope_theta", default)  # transformers only tests for 0
        scale = attention.scale * config.get_float("qk_scale_factor", 3.87)
        mixers = apply_windows(config, replace(attention, gated=True, scale=scale), mask)
        pairs = zip(mixers, thetas, strict=True)
        return [mixer if theta else replace(mixer, rope=None) for mixer, theta in pairs]

    def _add_outer_weights(self, module: ModuleTensors) -> None:
        module.add_vector("final_norm", "norm.weight", self.hidden_size)  # with no offset
        module.set_vector("embedding_norm", *make_constant(self.hidden_size))

    def _get_qkv(self, module: ModuleTensors, mixer: Attention) -> list[TensorView]:
        module.set_vector("query_norm", *make_constant(mixer.head_dim))
        module.set_vector("key_norm", *make_constant(mixer.head_dim))
        gates = module.get_weight("gate_proj", mixer.output_size)
        return [*super()._get_qkv(module, replace(mixer, gated=False)), gates]
