"""Gemma 3: norms before and after each branch, and a separate RoPE for sliding layers."""

from dataclasses import replace
from typing import ClassVar

from flashstream.architecture import Architecture, Attention, DenseFfn, Rope
from flashstream.architecture.serialization import FULL_ATTENTION, SLIDING_ATTENTION
from flashstream.checkpoint.families.layer_types import apply_windows, read_layer_mask
from flashstream.checkpoint.families.llama import Llama
from flashstream.checkpoint.families.rope import ORIGINAL_CONTEXT_KEY, read_rope
from flashstream.checkpoint.settings import Settings


class Gemma3(Llama):
    class_names = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
    defaults: ClassVar = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "head_dim": 256,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "rope_theta": 1e6,
    }
    norm_names: ClassVar = {
        "attention_norm": "input_layernorm",
        "attention_norm_after": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "ffn_norm_after": "post_feedforward_layernorm",
    }
    norm_offset, has_qk_norm = 1.0, True
    bias_settings = ("attention_bias",)

    def _read_architecture(self, config: Settings) -> Architecture:
        config.require_value("final_logit_softcapping", None)
        config.require_value("attn_logit_softcapping", None)
        config.require_value("use_bidirectional_attention", False)
        model = super()._read_architecture(config)
        return replace(model, embedding=replace(model.embedding, scale=model.hidden_size**0.5))

    def _get_rope_settings(self, config: Settings) -> Settings:
        section = config.get_section("rope_parameters").get_section(FULL_ATTENTION)
        legacy = config.get_section("rope_scaling")
        # transformers ignores "type" in this family.
        config.reject_if("type" in legacy and "rope_type" not in legacy, "rope_scaling")
        return section.override_keys(legacy.values)

    def _read_sliding_rope(self, config: Settings, head_dim: int) -> Rope:
        outer = config.override_keys({"rope_theta": config.get("rope_local_base_freq")})
        section = config.get_section("rope_parameters").get_section(SLIDING_ATTENTION)
        rope = read_rope(outer, section, head_dim, self._read_max_context(config))
        config.reject_if(rope.rotary_dim != head_dim or rope.short_context, "rope_parameters")
        return rope

    def _read_mixers(self, config: Settings, attention: Attention) -> list[Attention]:
        attention = replace(attention, scale=config.get_float("query_pre_attn_scalar", 256) ** -0.5)
        period = config.get_int("sliding_window_pattern", 6)
        mask = read_layer_mask(config, SLIDING_ATTENTION, period=period)
        sliding_rope = self._read_sliding_rope(config, attention.head_dim)
        for rope in filter(None, (attention.rope, sliding_rope)):
            # transformers also ignores these two keys in this family.
            config.reject_if(not rope.parameters.get("truncate", True), "truncate", False)
            if ORIGINAL_CONTEXT_KEY in rope.parameters:
                config.require_value(ORIGINAL_CONTEXT_KEY, None)
        return [
            replace(mixer, rope=sliding_rope) if is_sliding else mixer
            for mixer, is_sliding in zip(apply_windows(config, attention, mask), mask, strict=True)
        ]

    def _read_dense_ffn(self, config: Settings) -> DenseFfn:
        activation = config.get_activation("hidden_activation", "gelu_pytorch_tanh")
        return replace(super()._read_dense_ffn(config), activation=activation)
