"""The dense families that override only one or two of Llama's steps."""

from dataclasses import replace
from typing import Any, ClassVar

from flashstream.architecture import Architecture, Attention, DenseFfn
from flashstream.architecture.serialization import SLIDING_ATTENTION
from flashstream.checkpoint.families.base import FfnSources, ModuleTensors
from flashstream.checkpoint.families.layer_types import (
    apply_windows,
    read_full_layers,
    read_layer_mask,
    read_sliding_layers,
)
from flashstream.checkpoint.families.llama import Llama
from flashstream.checkpoint.formats.tensors import TensorView
from flashstream.checkpoint.settings import Settings


class Arcee(Llama):
    class_names = ("ArceeForCausalLM",)
    defaults: ClassVar = {
        "hidden_size": 2560,
        "intermediate_size": 18432,
        "hidden_act": "relu2",
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }

    def _read_dense_ffn(self, config: Settings) -> DenseFfn:
        return replace(super()._read_dense_ffn(config), gated=False)


class Mistral(Llama):
    class_names: ClassVar[tuple[str, ...]] = (
        "MistralForCausalLM",
        "Mistral3ForConditionalGeneration",
    )
    defaults: ClassVar = {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }
    bias_settings: ClassVar[tuple[str, ...]] = ()

    def _read_mixers(self, config: Settings, attention: Attention) -> list[Attention]:
        return apply_windows(config, attention, read_layer_mask(config, SLIDING_ATTENTION))


class Granite(Llama):
    class_names: ClassVar[tuple[str, ...]] = ("GraniteForCausalLM",)

    def _read_architecture(self, config: Settings) -> Architecture:
        model = super()._read_architecture(config)
        return replace(
            model,
            embedding=replace(model.embedding, scale=config.get_float("embedding_multiplier", 1)),
            residual_scale=config.get_float("residual_multiplier", 1),
            logit_scale=1 / config.get_float("logits_scaling", 1),
        )

    def _read_attention(self, config: Settings) -> Attention:
        attention = super()._read_attention(config)
        default = attention.scale if "attention_multiplier" in config.null_keys else 1
        return replace(attention, scale=config.get_float("attention_multiplier", default))


class Qwen3(Llama):
    class_names: ClassVar[tuple[str, ...]] = ("Qwen3ForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "head_dim": 128,
    }
    has_qk_norm = True
    bias_settings: ClassVar[tuple[str, ...]] = ("attention_bias",)

    def _read_mixers(self, config: Settings, attention: Attention) -> list[Attention]:
        if not config.get_bool("use_sliding_window", False):
            return read_full_layers(config, attention)
        start = config.get_int("max_window_layers", 28, minimum=0)
        return apply_windows(config, attention, read_layer_mask(config, SLIDING_ATTENTION, start))


class Qwen2(Qwen3):
    class_names = ("Qwen2ForCausalLM",)
    defaults: ClassVar = {**Qwen3.defaults, "head_dim": None}
    has_qk_norm = False

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.has_qkv_bias, self.has_out_bias = True, False


class Phi3(Mistral):
    class_names = ("Phi3ForCausalLM",)
    defaults: ClassVar = {
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
    }
    allows_auto_map = partial_rotary = True

    def _read_mixers(self, config: Settings, attention: Attention) -> list[Attention]:
        return read_sliding_layers(config, attention)

    def _get_rope_settings(self, config: Settings) -> Settings:
        section = super()._get_rope_settings(config)
        is_longrope = section.get("rope_type", section.get("type")) in ("su", "yarn")
        return section.override_keys({"rope_type": "longrope"}) if is_longrope else section

    def _get_qkv(self, module: ModuleTensors, mixer: Attention) -> list[TensorView]:
        return [module.get_weight("qkv_proj", mixer.input_size)]

    def _get_ffn_matrices(self, module: ModuleTensors, ffn: DenseFfn) -> FfnSources:
        return self._get_fused_ffn_matrices(module, ffn)
