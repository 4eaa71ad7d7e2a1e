"""The Llama adapter, in steps that most other adapters override."""

from collections.abc import Sequence
from typing import ClassVar

from flashstream.architecture import (
    Architecture,
    Attention,
    DenseFfn,
    Embedding,
    GatedStreams,
    Layer,
    Mixer,
    Norm,
    Rope,
    RoutedFfn,
)
from flashstream.checkpoint.families import base
from flashstream.checkpoint.families.layer_types import read_full_layers, read_layer_count
from flashstream.checkpoint.families.rope import read_rope
from flashstream.checkpoint.formats.derived_tensors import split_columns
from flashstream.checkpoint.formats.tensors import TensorView
from flashstream.checkpoint.settings import Settings
from flashstream.store.roles import TableRole


def get_up_names(ffn: DenseFfn) -> tuple[str, ...]:
    return ("gate_proj", "up_proj") if ffn.gated else ("up_proj",)


class Llama(base.Family):
    class_names: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM", "LLaMAForCausalLM")
    norm_names: ClassVar = {
        "attention_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
    }
    has_qk_norm = False  # on each head's queries and keys
    bias_settings: ClassVar[tuple[str, ...]] = ("attention_bias", "mlp_bias")  # the supported keys

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        enabled_keys = {key for key in self.bias_settings if config.get_bool(key, False)}
        self.has_qkv_bias = self.has_out_bias = "attention_bias" in enabled_keys
        self.has_ffn_bias = "mlp_bias" in enabled_keys

    def _read_architecture(self, config: Settings) -> Architecture:
        is_tied = config.get_bool("tie_word_embeddings", False)
        return Architecture(
            family=config.values["model_type"],
            hidden_size=self._read_hidden_size(config),
            max_context=self._read_max_context(config),
            embedding=Embedding(config.get_int("vocab_size", 32000), is_tied),
            layers=tuple(self._read_layers(config)),
            norm=Norm(config.get_float("rms_norm_eps", 1e-6)),
        )

    def _read_layers(self, config: Settings) -> list[Layer]:
        return list(map(Layer, self._read_all_mixers(config), self._read_ffns(config)))

    def _read_all_mixers(self, config: Settings) -> Sequence[Mixer]:
        return self._read_mixers(config, self._read_attention(config))

    def _read_hidden_size(self, config: Settings) -> int:
        return config.get_int("hidden_size", 4096)

    def _read_max_context(self, config: Settings) -> int:
        return config.get_int("max_position_embeddings", 2048)

    def _get_rope_settings(self, config: Settings) -> Settings:
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        return config.get_section(key)

    def _read_attention(self, config: Settings) -> Attention:
        """Return the attention of a layer with no sliding window."""
        head_count = config.get_int("num_attention_heads", 32)
        kv_head_count = config.get_int("num_key_value_heads", head_count)
        config.reject_if(head_count % kv_head_count, "num_key_value_heads", kv_head_count)
        default_dim = self._read_hidden_size(config) // head_count
        head_dim = config.get_int("head_dim", default_dim, maximum=base.MAX_HEAD_DIM)
        rope = self._read_rope(config, head_dim)
        return Attention(head_count, kv_head_count, head_dim, head_dim**-0.5, rope)

    def _read_rope(self, config: Settings, head_dim: int) -> Rope:
        section = self._get_rope_settings(config)
        rope = read_rope(config, section, head_dim, self._read_max_context(config))
        factor = rope.rotary_dim / head_dim
        config.reject_if(factor != 1 and not self.partial_rotary, "partial_rotary_factor", factor)
        return rope

    def _read_mixers(self, config: Settings, attention: Attention) -> Sequence[Mixer]:
        """Return each layer's mixer, given the `attention` of a layer with no window."""
        # In a family that has no window, transformers would apply one to its cache, not its mask.
        window = config.get_int("sliding_window", minimum=0)
        config.reject_if(0 < window < self._read_max_context(config), "sliding_window")
        return read_full_layers(config, attention)

    def _read_dense_ffn(self, config: Settings) -> DenseFfn:
        neuron_count = config.get_int("intermediate_size", 11008)
        return DenseFfn(neuron_count, config.get_activation("hidden_act", "silu"))

    def _read_ffns(self, config: Settings) -> Sequence[DenseFfn | RoutedFfn]:
        """Return each layer's FFN."""
        return [self._read_dense_ffn(config)] * read_layer_count(config)

    # The `_get_*` steps return a module's matrices, and add its norms and biases to its output.

    def _add_outer_weights(self, module: base.ModuleTensors) -> None:
        self._add_branch_norm(module, "final_norm")

    def _add_layer(
        self, module: base.ModuleTensors, layer: Layer, sources: base.LayerSources
    ) -> None:
        assert layer.mixer and layer.ffn
        for key in self.norm_names:
            self._add_branch_norm(module, key)
        sources.mixer = self._get_mixer(module, layer.mixer)
        sources.ffn = self._get_ffn(module.get_submodule("mlp"), layer.ffn)

    def _add_branch_norm(self, module: base.ModuleTensors, key: str) -> None:
        """Add a norm of `norm_names` or the final norm, and any stream gates that it feeds."""
        final_name = "shared_head.norm" if module.prefix else "norm"
        module.add_norm(key, self.norm_names.get(key, final_name))

    def _add_mtp_weights(self, module: base.ModuleTensors) -> None:
        model, size = self.architecture, self.hidden_size
        if "e_proj.weight" in module:
            halves = [module.get_weight("e_proj"), module.get_weight("h_proj")]
        else:
            halves = split_columns(module.get_weight("eh_proj", size, 2 * size), size, size)
        module.set_matrix(TableRole.MTP_EMBEDDING, halves[0])
        module.set_matrix(TableRole.MTP_HIDDEN, halves[1])
        is_per_stream = isinstance(model.streams, GatedStreams)
        module.add_norm("embedding_norm", "enorm")
        module.add_norm("previous_norm", "hnorm", model.residual_size if is_per_stream else size)
        self._add_branch_norm(module, "final_norm")
        module.ignore_tensors("embed_tokens.weight", "shared_head.head.weight")  # duplicates

    def _get_mixer(self, module: base.ModuleTensors, mixer: Mixer) -> base.MixerSources:
        assert isinstance(mixer, Attention)
        return self._get_attention(module.get_submodule("self_attn"), mixer)

    def _get_attention(self, module: base.ModuleTensors, mixer: Attention) -> base.MixerSources:
        qkv = self._get_qkv(module, mixer)
        if self.has_out_bias:
            module.add_vector("out_bias", "o_proj.bias", self.hidden_size)
        if self.has_qk_norm:
            module.add_norm("query_norm", "q_norm", mixer.head_dim)
            module.add_norm("key_norm", "k_norm", mixer.head_dim)
        return base.MixerSources(qkv, module.get_weight("o_proj", column_count=mixer.output_size))

    def _get_qkv(self, module: base.ModuleTensors, mixer: Attention) -> list[TensorView]:
        query_size = mixer.output_size * (1 + mixer.gated)
        sizes = {"q_proj": query_size, "k_proj": mixer.kv_size, "v_proj": mixer.kv_size}
        if self.has_qkv_bias:
            module.set_vector("qkv_bias", *(module.get(f"{n}.bias", sizes[n]) for n in sizes))
        return [module.get_weight(name, size) for name, size in sizes.items()]

    def _get_ffn(
        self, module: base.ModuleTensors, ffn: DenseFfn | RoutedFfn
    ) -> base.FfnSources | base.ExpertSources:
        if isinstance(ffn, RoutedFfn):
            return self._get_experts(module, ffn)
        matrices = self._get_ffn_matrices(module, ffn)
        if self.has_ffn_bias:
            biases = (module.get(f"{name}.bias", ffn.neuron_count) for name in get_up_names(ffn))
            module.set_vector("up_bias", *biases)
            module.add_vector("down_bias", "down_proj.bias", self.hidden_size)
        return matrices

    def _get_experts(self, module: base.ModuleTensors, ffn: RoutedFfn) -> base.ExpertSources:
        raise NotImplementedError

    def _get_ffn_matrices(self, module: base.ModuleTensors, ffn: DenseFfn) -> base.FfnSources:
        up = [module.get_weight(name, ffn.neuron_count) for name in get_up_names(ffn)]
        return base.FfnSources(up, module.get_weight("down_proj", column_count=ffn.neuron_count))

    def _get_fused_ffn_matrices(self, module: base.ModuleTensors, ffn: DenseFfn) -> base.FfnSources:
        up = module.get_weight("gate_up_proj", ffn.up_row_count).split_rows(ffn.neuron_count)
        return base.FfnSources(up, module.get_weight("down_proj", column_count=ffn.neuron_count))
