"""Gemma 4: two head sizes, shared keys and values, per-layer embeddings, and experts."""

from dataclasses import replace
from typing import Any, ClassVar

from flashstream.architecture import Architecture, Attention, DenseFfn, Layer, RoutedFfn, Router
from flashstream.architecture.serialization import FULL_ATTENTION, SLIDING_ATTENTION
from flashstream.checkpoint.families import base
from flashstream.checkpoint.families.gemma import Gemma3
from flashstream.checkpoint.families.layer_types import read_layer_count, read_layer_mask
from flashstream.checkpoint.families.mixtures import MAX_TOP_K, Mixture
from flashstream.checkpoint.families.rope import read_rope
from flashstream.checkpoint.formats.derived_tensors import make_constant
from flashstream.checkpoint.formats.tensors import TensorView
from flashstream.checkpoint.settings import Settings
from flashstream.store.encodings import SCALED_NVFP4
from flashstream.store.roles import TableRole

_HEAD_KEYS = {"head_dim", "num_key_value_heads"}


def _read_first_shared_kv_layer(config: Settings) -> int:
    layer_count = read_layer_count(config)
    return layer_count - config.get_int("num_kv_shared_layers", minimum=0, maximum=layer_count - 1)


def _read_layer_configs(config: Settings, sliding_mask: list[bool]) -> list[Settings]:
    """Return `config` with each layer's head size and KV head count."""
    global_values = {"head_dim": config.get_int("global_head_dim", 512)}
    if config.get_bool("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
        global_values["num_key_value_heads"] = config.get_int("num_global_key_value_heads")
    overrides = [{} if is_sliding else global_values for is_sliding in sliding_mask]
    if "per_layer_config" in config:
        section = config.get_section("per_layer_config")
        by_index = {n.lstrip("0") or "0": section.get_section(n).values for n in section.values}
        overrides = [by_index.pop(str(index), {}) for index in range(len(sliding_mask))]
        config.reject_if(by_index or set().union(*overrides) - _HEAD_KEYS, "per_layer_config")
    return list(map(config.override_keys, overrides))


class Gemma4(Mixture):
    class_names: ClassVar[tuple[str, ...]] = ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")
    defaults: ClassVar[dict[str, Any]] = {
        **Gemma3.defaults,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            SLIDING_ATTENTION: {"rope_theta": 1e4},
            FULL_ATTENTION: {
                "rope_type": "proportional",
                "partial_rotary_factor": 0.25,
                "rope_theta": 1e6,
            },
        },
    }
    norm_names, supported_keys = Gemma3.norm_names, ("per_layer_config",)
    allows_auto_map, bias_settings = True, ()

    def _read_architecture(self, config: Settings) -> Architecture:
        config.require_value("attention_bias", False)
        config.require_value("use_bidirectional_attention", "vision")
        model = super()._read_architecture(config)
        if size := config.get_int("hidden_size_per_layer_input", minimum=0):
            config.require_value("vocab_size_per_layer_input", model.vocab_size)
        embedding = replace(model.embedding, scale=model.hidden_size**0.5, per_layer_size=size)
        logit_cap = config.get_float(key) if (key := "final_logit_softcapping") in config else 0
        return replace(model, embedding=embedding, logit_cap=logit_cap)

    def _read_layer_attention(self, config: Settings, is_sliding: bool) -> Attention:
        head_count = config.get_int("num_attention_heads")
        kv_head_count = config.get_int("num_key_value_heads")
        config.reject_if(head_count % kv_head_count, "num_key_value_heads")
        head_dim = config.get_int("head_dim", maximum=base.MAX_HEAD_DIM)
        layer_type = SLIDING_ATTENTION if is_sliding else FULL_ATTENTION
        section = config.get_section("rope_parameters").get_section(layer_type)
        max_context = self._read_max_context(config)
        rope = read_rope(Settings({}, config.origin), section, head_dim, max_context)
        config.reject_if(rope.rotary_dim != head_dim, "rope_parameters")
        attention = Attention(head_count, kv_head_count, head_dim, scale=1.0, rope=rope)
        if is_sliding:
            return replace(attention, window=config.get_int("sliding_window"))
        return replace(attention, values_from_keys=config.get_bool("attention_k_eq_v", False))

    def _read_all_mixers(self, config: Settings) -> list[Attention]:
        # transformers forces full attention in the last layer.
        mask = [*read_layer_mask(config, SLIDING_ATTENTION, period=6)[:-1], False]
        mixers = list(map(self._read_layer_attention, _read_layer_configs(config, mask), mask))
        start = _read_first_shared_kv_layer(config)
        owners = {is_sliding: index for index, is_sliding in enumerate(mask[:start])}
        for index in range(start, len(mixers)):
            owner = owners.get(mask[index])
            is_invalid = owner is None or mixers[owner] != mixers[index]
            config.reject_if(is_invalid, "num_kv_shared_layers")
            mixers[index] = replace(mixers[index], kv_layer=owner, values_from_keys=False)
        return mixers

    def _read_ffns(self, config: Settings) -> list[DenseFfn | RoutedFfn]:
        activation = config.get_activation("hidden_activation", "gelu_pytorch_tanh")
        sizes = [config.get_int("intermediate_size")] * read_layer_count(config)
        if config.get_bool("use_double_wide_mlp", False):
            start = _read_first_shared_kv_layer(config)
            sizes[start:] = [2 * size for size in sizes[start:]]
        if not config.get_bool("enable_moe_block", False):
            return [DenseFfn(size, activation) for size in sizes]
        expert_count = config.get_int("num_experts", maximum=base.MAX_EXPERTS)
        top_k = config.get_int("top_k_experts", maximum=min(expert_count, MAX_TOP_K))
        expert = DenseFfn(config.get_int("moe_intermediate_size"), activation)
        router = Router(expert_count, top_k)
        return [RoutedFfn(expert, router, DenseFfn(size, activation)) for size in sizes]

    def _add_outer_weights(self, module: base.ModuleTensors) -> None:
        super()._add_outer_weights(module)
        if size := (model := self.architecture).embedding.per_layer_size:
            width = len(model.layers) * size
            embeddings = module.get_weight("embed_tokens_per_layer", model.vocab_size, width)
            projection = module.get_weight("per_layer_model_projection", width)
            module.set_matrix(TableRole.LAYER_EMBEDDINGS, embeddings)
            module.set_matrix(TableRole.LAYER_PROJECTION, projection)
            module.add_norm("layer_projection_norm", "per_layer_projection_norm", size)

    def _add_layer(
        self, module: base.ModuleTensors, layer: Layer, sources: base.LayerSources
    ) -> None:
        super()._add_layer(module, layer, sources)
        module.add_vector("layer_scale", "layer_scalar", 1)
        if isinstance(layer.ffn, RoutedFfn):  # the standard FFN norm feeds only the shared expert
            module.set_vector("shared_norm", *sources.vectors["ffn_norm"])
            module.add_norm("ffn_norm", "pre_feedforward_layernorm_2")
            module.add_norm("shared_norm_after", "post_feedforward_layernorm_1")
            module.add_norm("experts_norm_after", "post_feedforward_layernorm_2")
        if size := self.architecture.embedding.per_layer_size:
            module.set_matrix(TableRole.LAYER_GATE, module.get_weight("per_layer_input_gate", size))
            out = module.get_weight("per_layer_projection", column_count=size)
            module.set_matrix(TableRole.LAYER_OUT, out)
            module.add_norm("layer_embedding_norm", "post_per_layer_input_norm")

    def _get_qkv(self, module: base.ModuleTensors, mixer: Attention) -> list[TensorView]:
        sizes = {"q": mixer.output_size}
        module.add_norm("query_norm", "q_norm", mixer.head_dim)
        if mixer.kv_layer is None:
            sizes |= dict.fromkeys("k" if mixer.values_from_keys else "kv", mixer.kv_size)
            module.add_norm("key_norm", "k_norm", mixer.head_dim)
            module.set_vector("value_norm", *make_constant(mixer.head_dim))
        else:  # published checkpoints have these unused tensors
            module.ignore_tensors("k_proj.weight", "v_proj.weight", "k_norm.weight")
        return [module.get_weight(f"{name}_proj", size) for name, size in sizes.items()]

    def _get_experts(self, module: base.ModuleTensors, ffn: RoutedFfn) -> base.ExpertSources:
        assert ffn.shared
        layer, expert_count = module.get_parent(), ffn.router.expert_count
        scale = layer.get("gate.scale", self.hidden_size)
        layer.set_vector("router_norm", scale.map(lambda values: values * self.hidden_size**-0.5))
        layer.set_vector("router", layer.get_weight("gate.proj", expert_count))
        routed = self._get_routed_experts(layer.get_submodule("experts"), ffn)
        if routed[0].down.tensor.encoding == SCALED_NVFP4:  # its scales include the experts'
            layer.set_vector("expert_scales", *make_constant(expert_count))
        else:
            layer.add_vector("expert_scales", "gate.per_expert_scale", expert_count)
        return base.ExpertSources(routed, self._get_ffn_matrices(module, ffn.shared))


class Gemma4Unified(Gemma4):
    """A Gemma 4 whose text model has neither experts nor per-layer embeddings."""

    class_names = ("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration")
    defaults: ClassVar = {
        **Gemma4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }

    def _read_architecture(self, config: Settings) -> Architecture:
        config.require_value("hidden_size_per_layer_input", 0)
        config.require_value("enable_moe_block", False)
        return super()._read_architecture(config)
