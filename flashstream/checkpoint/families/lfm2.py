"""LFM2: mostly short convolutions, with attention between them."""

from dataclasses import replace
from typing import Any, ClassVar

from flashstream.architecture import (
    Attention,
    Convolution,
    DenseFfn,
    Mixer,
    RoutedFfn,
    ShortConvolution,
)
from flashstream.architecture.serialization import FULL_ATTENTION
from flashstream.checkpoint.families import base
from flashstream.checkpoint.families.layer_types import read_layer_count
from flashstream.checkpoint.families.llama import Llama
from flashstream.checkpoint.families.mixtures import Mixture
from flashstream.checkpoint.settings import Settings
from flashstream.store.layouts import LANES, round_up

CONVOLUTION = "conv"


class Lfm2(Llama):
    class_names: ClassVar[tuple[str, ...]] = ("Lfm2ForCausalLM", "LFM2ForCausalLM")
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 65536,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
    }
    aliases: ClassVar[dict[str, str]] = {
        "norm_eps": "rms_norm_eps",
        "tie_embedding": "tie_word_embeddings",
        "block_ff_dim": "intermediate_size",
    }
    rename_rules: ClassVar = {
        r"\.embedding_norm\.": ".norm.",
        r"\.feed_forward\.": ".mlp.",
        r"\.self_attn\.out_proj\.": ".self_attn.o_proj.",
        r"\.([qk])_layernorm\.": r".\1_norm.",
    }
    norm_names: ClassVar = {"attention_norm": "operator_norm", "ffn_norm": "ffn_norm"}
    allows_auto_map, has_qk_norm, bias_settings = True, True, ()

    def _read_mixers(self, config: Settings, attention: Attention) -> list[Mixer]:
        config.require_value("conv_bias", False)
        layers = range(read_layer_count(config))
        full_layers = config.get_ints("full_attn_idxs") if "full_attn_idxs" in config else layers
        default = [FULL_ATTENTION if index in full_layers else CONVOLUTION for index in layers]
        kernel_size = config.get_int("conv_L_cache", 3, 2, base.MAX_KERNEL_SIZE)
        convolution = Convolution(config.get_multiple("hidden_size", LANES), kernel_size)
        mixers = {FULL_ATTENTION: attention, CONVOLUTION: ShortConvolution(convolution)}
        return [mixers[name] for name in config.get_per_layer("layer_types", default, [*mixers])]

    def _read_dense_ffn(self, config: Settings) -> DenseFfn:
        size = config.get_int("intermediate_size")
        if config.get_bool("block_auto_adjust_ff_dim", True):
            size = int(int(2 * size / 3) * config.get_float("block_ffn_dim_multiplier", 1))
            size = round_up(size, config.get_int("block_multiple_of", 256))
        return DenseFfn(max(size, 1))

    def _get_mixer(self, module: base.ModuleTensors, mixer: Mixer) -> base.MixerSources:
        if not isinstance(mixer, ShortConvolution):
            return super()._get_mixer(module, mixer)
        taps = module.get_weight("conv.conv", column_count=mixer.convolution.kernel_size)
        module.set_vector("taps", taps.transpose())
        inputs = module.get_weight("conv.in_proj", mixer.input_size)
        return base.MixerSources([inputs], module.get_weight("conv.out_proj"))


class Lfm2Moe(Mixture, Lfm2):
    class_names = ("Lfm2MoeForCausalLM",)
    defaults: ClassVar = {
        **Lfm2.defaults,
        "hidden_size": 2048,
        "intermediate_size": 7168,
        "norm_topk_prob": True,
    }
    default_expert_count, default_top_k, supports_norm_topk_prob = 32, 4, True

    def _read_ffns(self, config: Settings) -> list[DenseFfn | RoutedFfn]:
        self._has_expert_bias = config.get_bool("use_expert_bias", True)
        scale = config.get_float("routed_scaling_factor", 1)
        router = replace(self._read_router(config), scoring="sigmoid", scale=scale)
        routed = RoutedFfn(DenseFfn(config.get_int("moe_intermediate_size", 1792)), router)
        dense = DenseFfn(config.get_int("intermediate_size"))
        dense_count = config.get_int("num_dense_layers", 2, minimum=0)
        return [dense if n < dense_count else routed for n in range(read_layer_count(config))]

    def _get_experts(self, module: base.ModuleTensors, ffn: RoutedFfn) -> base.ExpertSources:
        if self._has_expert_bias:
            module.add_vector("choice_bias", "expert_bias", ffn.router.expert_count)
        return super()._get_experts(module, ffn)
