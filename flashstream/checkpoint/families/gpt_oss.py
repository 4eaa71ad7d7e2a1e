"""gpt-oss: attention sinks, and experts with biases and a clamped activation."""

from dataclasses import replace
from typing import ClassVar

from flashstream.architecture import Attention, DenseFfn, RoutedFfn
from flashstream.architecture.serialization import SLIDING_ATTENTION
from flashstream.checkpoint.families.base import ExpertSources, FfnSources, ModuleTensors
from flashstream.checkpoint.families.layer_types import apply_windows, read_layer_mask
from flashstream.checkpoint.families.mixtures import Mixture
from flashstream.checkpoint.formats.tensors import TensorView
from flashstream.checkpoint.settings import Settings
from flashstream.utils.activations import CLAMPED_GLU, CLAMPED_GLU_LIMIT, CLAMPED_GLU_SLOPE


class GptOss(Mixture):
    class_names = ("GptOssForCausalLM",)
    defaults: ClassVar = {
        "num_hidden_layers": 36,
        "vocab_size": 201088,
        "hidden_size": 2880,
        "head_dim": 64,
        "intermediate_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "sliding_window": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "rope_theta": 150000,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    }
    default_expert_count, default_top_k = 128, 4

    def _get_rope_settings(self, config: Settings) -> Settings:
        if "rope_parameters" in config.null_keys:
            config = config.override_keys({"rope_parameters": self.defaults["rope_parameters"]})
        return super()._get_rope_settings(config)

    def _read_mixers(self, config: Settings, attention: Attention) -> list[Attention]:
        mask = read_layer_mask(config, SLIDING_ATTENTION, period=2)
        return apply_windows(config, attention, mask)

    def _read_expert(self, config: Settings) -> DenseFfn:
        config.require_value("swiglu_limit", CLAMPED_GLU_LIMIT)
        config.require_value("swiglu_alpha", CLAMPED_GLU_SLOPE)
        return replace(super()._read_expert(config), activation=CLAMPED_GLU)

    def _get_qkv(self, module: ModuleTensors, mixer: Attention) -> list[TensorView]:
        module.add_vector("sinks", "sinks", mixer.head_count)
        return super()._get_qkv(module, mixer)

    def _get_routed_experts(self, module: ModuleTensors, ffn: RoutedFfn) -> list[FfnSources]:
        """Also accept OpenAI's layout: gate and up alternate, and floats are [input, output]."""
        if "gate_proj.weight" in module:
            return super()._get_routed_experts(module, ffn)

        def unstack_experts(name: str, output_size: int, input_size: int) -> list[TensorView]:
            count = ffn.router.expert_count
            if f"{name}_blocks" in module:
                return module.unstack(f"{name}_blocks", count, output_size, input_size)
            return [m.transpose() for m in module.unstack(name, count, input_size, output_size)]

        ups = unstack_experts("gate_up_proj", ffn.expert.up_row_count, self.hidden_size)
        downs = unstack_experts("down_proj", self.hidden_size, ffn.expert.neuron_count)
        return [FfnSources([up], down) for up, down in zip(ups, downs, strict=True)]

    def _get_experts(self, module: ModuleTensors, ffn: RoutedFfn) -> ExpertSources:
        def get_bias(name: str, size: int) -> TensorView:
            name = f"{module.prefix}experts.{name}_proj"
            return module.index.get(f"{name}_bias|{name}.bias", ffn.router.expert_count, size)

        experts = super()._get_experts(module, ffn)
        module.add_vector("router_bias", "gate.bias", ffn.router.expert_count)
        if "experts.gate_proj.bias" in module:
            up = [get_bias(name, ffn.expert.neuron_count) for name in ("gate", "up")]
        else:
            up = [get_bias("gate_up", ffn.expert.up_row_count)]
        experts.biases = {"up_bias": up, "down_bias": [get_bias("down", self.hidden_size)]}
        return experts
