"""Mixtures of experts with a softmax router."""

from dataclasses import replace
from typing import ClassVar

from flashstream.architecture import Attention, DenseFfn, RoutedFfn, Router
from flashstream.checkpoint.families import base
from flashstream.checkpoint.families.dense import Granite, Mistral, Qwen3
from flashstream.checkpoint.families.layer_types import read_layer_count, read_sliding_layers
from flashstream.checkpoint.families.llama import Llama, get_up_names
from flashstream.checkpoint.formats.tensors import TensorView
from flashstream.checkpoint.settings import Settings

MAX_TOP_K = 64


class Mixture(Llama):
    default_expert_count, default_top_k = 8, 2
    supports_dense_layers = False  # in transformers: `mlp_only_layers` and `decoder_sparse_step`
    supports_norm_topk_prob = False  # else the selected experts' weights always sum to 1
    shared_expert_name = "shared_expert"

    def _read_expert(self, config: Settings) -> DenseFfn:
        return self._read_dense_ffn(config)

    def _read_shared_expert(self, config: Settings) -> DenseFfn | None:
        return None

    def _read_router(self, config: Settings) -> Router:
        key = "num_experts" if "num_experts" in config else "num_local_experts"
        expert_count = config.get_int(key, self.default_expert_count, maximum=base.MAX_EXPERTS)
        top_k = config.get_int("num_experts_per_tok", self.default_top_k, maximum=MAX_TOP_K)
        config.reject_if(top_k > expert_count, "num_experts_per_tok", top_k)
        key, default = "norm_topk_prob", self.defaults.get("norm_topk_prob", False)  # also for null
        is_unnormalized = self.supports_norm_topk_prob and not config.get_bool(key, default)
        return Router(expert_count, top_k, is_unnormalized)

    def _read_routed_ffn(self, config: Settings) -> RoutedFfn:
        expert, router = self._read_expert(config), self._read_router(config)
        return RoutedFfn(expert, router, self._read_shared_expert(config))

    def _read_ffns(self, config: Settings) -> list[DenseFfn | RoutedFfn]:
        if not self.supports_dense_layers:
            config.require_value("mlp_only_layers", [])
            config.require_value("decoder_sparse_step", 1)
        dense_layers = set(config.get_ints("mlp_only_layers"))
        period, routed = config.get_int("decoder_sparse_step", 1), self._read_routed_ffn(config)
        layers = range(read_layer_count(config))
        dense_layers.update(index for index in layers if (index + 1) % period)
        return [self._read_dense_ffn(config) if i in dense_layers else routed for i in layers]

    def _get_experts(self, module: base.ModuleTensors, ffn: RoutedFfn) -> base.ExpertSources:
        module.set_vector("router", module.get_weight("gate", ffn.router.expert_count))
        self._add_gate_vectors(module, ffn)
        experts = base.ExpertSources(self._get_routed_experts(module.get_submodule("experts"), ffn))
        if ffn.shared:
            shared_module = module.get_submodule(self.shared_expert_name)
            experts.shared = self._get_ffn_matrices(shared_module, ffn.shared)
        return experts

    def _add_gate_vectors(self, module: base.ModuleTensors, ffn: RoutedFfn) -> None:
        """Add the vectors that weight the experts, other than the router's matrix."""
        if ffn.shared:
            module.set_vector("shared_gate", module.get_weight("shared_expert_gate", 1))

    def _get_routed_experts(
        self, module: base.ModuleTensors, ffn: RoutedFfn
    ) -> list[base.FfnSources]:
        """Accept a module per expert, or stacked tensors with gate and up fused or separate."""
        count, neuron_count = ffn.router.expert_count, ffn.expert.neuron_count
        if "0.down_proj.weight" in module:
            expert_modules = (module.get_submodule(str(index)) for index in range(count))
            return [self._get_ffn_matrices(expert, ffn.expert) for expert in expert_modules]
        if "gate_proj.weight" in module or not ffn.expert.gated:
            names = get_up_names(ffn.expert)
            stacks = (module.unstack(name, count, neuron_count, self.hidden_size) for name in names)
            ups = list(map(list, zip(*stacks, strict=True)))
        else:
            fused = module.unstack("gate_up_proj", count, 2 * neuron_count, self.hidden_size)
            ups = [gate_up.split_rows(neuron_count) for gate_up in fused]
        downs = module.unstack("down_proj", count, self.hidden_size, neuron_count)
        return list(map(base.FfnSources, ups, downs))


class GraniteMoe(Mixture, Granite):
    class_names = ("GraniteMoeForCausalLM",)


class Mixtral(Mixture, Mistral):
    class_names = ("MixtralForCausalLM",)
    defaults: ClassVar = {
        **Mistral.defaults,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    }

    def _read_mixers(self, config: Settings, attention: Attention) -> list[Attention]:
        return read_sliding_layers(config, attention)


class Qwen3Moe(Mixture, Qwen3):
    class_names = ("Qwen3MoeForCausalLM",)
    defaults: ClassVar = {
        **Qwen3.defaults,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "head_dim": None,
    }
    default_expert_count, default_top_k = 128, 8
    supports_dense_layers = supports_norm_topk_prob = True

    def _read_mixers(self, config: Settings, attention: Attention) -> list[Attention]:
        if config.get_bool("use_sliding_window", False):
            return read_sliding_layers(config, attention)
        return [attention] * read_layer_count(config)

    def _read_expert(self, config: Settings) -> DenseFfn:
        neuron_count = config.get_int("moe_intermediate_size", 768)
        return replace(self._read_dense_ffn(config), neuron_count=neuron_count)


class Olmoe(Mixture):
    class_names = ("OlmoeForCausalLM",)
    defaults: ClassVar = {
        "vocab_size": 50304,
        "hidden_size": 2048,
        "intermediate_size": 2048,
        "rms_norm_eps": 1e-5,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "max_position_embeddings": 4096,
    }
    default_expert_count, default_top_k = 64, 8
    supports_norm_topk_prob = True

    def _read_attention(self, config: Settings) -> Attention:
        config.require_value("clip_qkv", None)
        return super()._read_attention(config)

    def _get_qkv(self, module: base.ModuleTensors, mixer: Attention) -> list[TensorView]:
        qkv = super()._get_qkv(module, mixer)
        module.add_norm("query_norm", "q_norm", mixer.output_size)  # across all heads
        module.add_norm("key_norm", "k_norm", mixer.kv_size)
        return qkv
