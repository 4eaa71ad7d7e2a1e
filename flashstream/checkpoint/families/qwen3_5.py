"""Qwen3-Next and Qwen3.5: mostly Gated DeltaNet layers, with gated attention between them."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from flashstream.architecture import Attention, Convolution, DeltaNet, DenseFfn, Layer, Mixer
from flashstream.architecture.serialization import LINEAR_ATTENTION
from flashstream.checkpoint.families import base
from flashstream.checkpoint.families.layer_types import read_layer_mask
from flashstream.checkpoint.families.llama import Llama
from flashstream.checkpoint.families.mixtures import Mixture
from flashstream.checkpoint.formats.tensors import TensorView
from flashstream.checkpoint.settings import Settings
from flashstream.store.layouts import LANES

CYCLED_KEY = "linear_value_heads_cycled"  # not in transformers: the head order of GGUF files


def add_recurrence_vectors(
    module: base.ModuleTensors, convolution: Convolution, head_count: int
) -> None:
    """Add the vectors that Gated DeltaNet and Mamba-2 have in common."""
    taps = module.get_weight("conv1d", convolution.channel_count, convolution.kernel_size)
    module.set_vector("taps", taps.transpose())
    module.set_vector("decay", module.get("A_log", head_count).map(lambda values: -np.exp(values)))
    module.add_vector("step_bias", "dt_bias", head_count)


def _read_delta_net(config: Settings) -> DeltaNet:
    net = DeltaNet(
        key_head_count=config.get_int("linear_num_key_heads", 16),
        value_head_count=config.get_int("linear_num_value_heads", 32),
        key_dim=config.get_int("linear_key_head_dim", 128, maximum=base.MAX_HEAD_DIM),
        value_dim=config.get_int("linear_value_head_dim", 128, maximum=base.MAX_HEAD_DIM),
        kernel_size=config.get_int("linear_conv_kernel_dim", 4, 2, base.MAX_KERNEL_SIZE),
        cycled=config.get_bool(CYCLED_KEY, False),
    )
    config.reject_if(net.key_dim % LANES, "linear_key_head_dim")
    config.reject_if(net.value_dim % LANES, "linear_value_head_dim")
    config.reject_if(net.value_head_count % net.key_head_count, "linear_num_value_heads")
    return net


def _get_delta_net_inputs(module: base.ModuleTensors, net: DeltaNet) -> list[TensorView]:
    def get_rows(fused_sizes: dict[str, int], sizes: dict[str, int]) -> list[TensorView]:
        """Accept separate matrices of `sizes`, or one with `fused_sizes` rows per key head."""
        fused_name = "in_proj_" + "".join(fused_sizes)
        if f"{fused_name}.weight" not in module:
            return [module.get_weight(f"in_proj_{name}", size) for name, size in sizes.items()]
        parts = module.get_weight(fused_name, sum(sizes.values())).split_rows(*fused_sizes.values())
        return [part for n in range(len(fused_sizes)) for part in parts[n :: len(fused_sizes)]]

    heads_per_key = net.value_head_count // net.key_head_count
    qkvz = dict.fromkeys("qk", net.key_dim) | dict.fromkeys("vz", heads_per_key * net.value_dim)
    return [
        *get_rows(qkvz, {"qkv": net.channel_count, "z": net.output_size}),
        *get_rows(dict.fromkeys("ba", heads_per_key), dict.fromkeys("ba", net.value_head_count)),
    ]


class Qwen35(Llama):
    class_names: ClassVar[tuple[str, ...]] = (
        "Qwen3_5ForCausalLM",
        "Qwen3_5ForConditionalGeneration",
    )
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 248320,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
    }
    norm_offset, has_qk_norm, partial_rotary = 1.0, True, True
    bias_settings: ClassVar[tuple[str, ...]] = ()

    def _read_mixers(self, config: Settings, attention: Attention) -> list[Attention | DeltaNet]:
        config.require_value("attention_bias", False)
        config.require_value("attn_output_gate", True)
        config.require_value("hidden_act", "silu")
        net, period = _read_delta_net(config), config.get_int("full_attention_interval", 4)
        mask = read_layer_mask(config, LINEAR_ATTENTION, period=period)
        config.reject_if(all(mask), "layer_types", [LINEAR_ATTENTION] * len(mask))
        return [net if is_linear else replace(attention, gated=True) for is_linear in mask]

    def _read_mtp_layer(self, config: Settings) -> Layer:
        return Layer(replace(self._read_attention(config), gated=True), self._read_ffns(config)[-1])

    def _get_qkv(self, module: base.ModuleTensors, mixer: Attention) -> list[TensorView]:
        queries_and_gates, keys, values = super()._get_qkv(module, mixer)
        heads = queries_and_gates.split_rows(mixer.head_dim)  # each query is followed by its gate
        return [*heads[::2], keys, values, *heads[1::2]]

    def _get_mixer(self, module: base.ModuleTensors, mixer: Mixer) -> base.MixerSources:
        if not isinstance(mixer, DeltaNet):
            return super()._get_mixer(module, mixer)
        module = module.get_submodule("linear_attn")
        inputs = _get_delta_net_inputs(module, mixer)
        convolution = Convolution(mixer.channel_count, mixer.kernel_size)
        add_recurrence_vectors(module, convolution, mixer.value_head_count)
        module.add_vector("value_norm", "norm.weight", mixer.value_dim)
        out = module.get_weight("out_proj", column_count=mixer.output_size)
        return base.MixerSources(inputs, out)


class Qwen35Moe(Mixture, Qwen35):
    class_names: ClassVar[tuple[str, ...]] = (
        "Qwen3_5MoeForCausalLM",
        "Qwen3_5MoeForConditionalGeneration",
    )
    defaults: ClassVar[dict[str, Any]] = {
        **Qwen35.defaults,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
    }
    default_expert_count, default_top_k = 256, 8

    def _read_expert(self, config: Settings) -> DenseFfn:
        return DenseFfn(config.get_int("moe_intermediate_size", 512))

    def _read_shared_expert(self, config: Settings) -> DenseFfn:
        return DenseFfn(config.get_int("shared_expert_intermediate_size", 512))


class Qwen3Next(Qwen35Moe):
    class_names = ("Qwen3NextForCausalLM",)
    defaults: ClassVar = {
        **Qwen35Moe.defaults,
        "vocab_size": 151936,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "norm_topk_prob": True,
    }
    default_expert_count, default_top_k = 512, 10
    supports_dense_layers = supports_norm_topk_prob = True
