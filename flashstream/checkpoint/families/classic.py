"""OPT and GPT-2: LayerNorm, learned positions and an FFN with no gate."""

from typing import ClassVar

from flashstream.architecture import Architecture, Attention, DenseFfn, Embedding, Layer, Norm
from flashstream.checkpoint.families import base
from flashstream.checkpoint.formats.tensors import TensorView
from flashstream.checkpoint.settings import Settings
from flashstream.errors import CheckpointError
from flashstream.store.roles import TableRole


def _add_layer_norm(module: base.ModuleTensors, key: str, name: str) -> None:
    module.add_norm(key, name)
    module.add_vector(f"{key}_bias", f"{name}.bias", module.family.hidden_size)


def _make_attention(hidden_size: int, head_count: int) -> Attention:
    head_dim, remainder = divmod(hidden_size, head_count)
    if remainder:
        raise CheckpointError(
            f"config.json: {head_count} heads do not divide a hidden size of {hidden_size}"
        )
    return Attention(head_count, head_count, head_dim, scale=head_dim**-0.5)


class Opt(base.Family):
    class_names = ("OPTForCausalLM",)

    def _read_architecture(self, config: Settings) -> Architecture:
        config.require_value("layer_norm_elementwise_affine", True)
        self._has_bias = config.get_bool("enable_bias", True)
        hidden_size = config.get_int("hidden_size", 768)
        pre_norm = config.get_bool("do_layer_norm_before", True)
        has_final_norm = pre_norm and not config.get_bool("_remove_final_layer_norm", False)
        embedding_size = config.get_int("word_embed_proj_dim", hidden_size)
        activation = config.get_activation("activation_function", "relu")
        attention = _make_attention(hidden_size, config.get_int("num_attention_heads", 12))
        layer = Layer(attention, DenseFfn(config.get_int("ffn_dim", 3072), activation, gated=False))
        return Architecture(
            family="opt",
            hidden_size=hidden_size,
            max_context=config.get_int("max_position_embeddings", 2048),
            embedding=Embedding(
                vocab_size=config.get_int("vocab_size", 50272),
                tied=config.get_bool("tie_word_embeddings", True),
                projected_size=0 if embedding_size == hidden_size else embedding_size,
                learned_positions=True,
                position_offset=2,
            ),
            layers=(layer,) * config.get_int("num_hidden_layers", 12, maximum=base.MAX_LAYERS),
            norm=Norm(1e-5, centred=True, pre_norm=pre_norm, final=has_final_norm),
        )

    def _add_layer(
        self, module: base.ModuleTensors, layer: Layer, sources: base.LayerSources
    ) -> None:
        def get_linear(key: str, names: list[str], *shape: int) -> list[TensorView]:
            if self._has_bias:
                biases = (module.get(f"{name}.bias", shape[0]) for name in names)
                module.set_vector(f"{key}_bias", *biases)
            return [module.get_weight(name, *shape) for name in names]

        assert isinstance(layer.ffn, DenseFfn)
        _add_layer_norm(module, "attention_norm", "self_attn_layer_norm")
        _add_layer_norm(module, "ffn_norm", "final_layer_norm")
        up = get_linear("up", ["fc1"], layer.ffn.neuron_count)
        (down,) = get_linear("down", ["fc2"], self.hidden_size, layer.ffn.neuron_count)
        qkv = get_linear("qkv", [f"self_attn.{name}_proj" for name in "qkv"], self.hidden_size)
        (out,) = get_linear("out", ["self_attn.out_proj"], self.hidden_size)
        sources.mixer, sources.ffn = base.MixerSources(qkv, out), base.FfnSources(up, down)

    def _add_outer_weights(self, module: base.ModuleTensors) -> None:
        model = self.architecture
        position_count = model.max_context + model.embedding.position_offset
        module.set_matrix(TableRole.POSITIONS, module.get_weight("embed_positions", position_count))
        if size := model.embedding.projected_size:
            project_in = module.get_weight("project_in", column_count=size)
            module.set_matrix(TableRole.PROJECT_IN, project_in)
            module.set_matrix(TableRole.PROJECT_OUT, module.get_weight("project_out", size))
        if model.norm.final:
            _add_layer_norm(module, "final_norm", "final_layer_norm")


class Gpt2(base.Family):
    class_names = ("GPT2LMHeadModel",)
    aliases: ClassVar = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    layer_prefix, embedding_name = "h", "wte"

    def _read_architecture(self, config: Settings) -> Architecture:
        config.require_value("scale_attn_weights", True)
        config.require_value("scale_attn_by_inverse_layer_idx", False)
        config.require_value("add_cross_attention", False)
        hidden_size = config.get_int("n_embd", 768)
        activation = config.get_activation("activation_function", "gelu_new")
        ffn = DenseFfn(config.get_int("n_inner", 4 * hidden_size), activation, gated=False)
        layer = Layer(_make_attention(hidden_size, config.get_int("n_head", 12)), ffn)
        is_tied = config.get_bool("tie_word_embeddings", True)
        return Architecture(
            family="gpt2",
            hidden_size=hidden_size,
            max_context=config.get_int("n_positions", 1024),
            embedding=Embedding(
                config.get_int("vocab_size", 50257), is_tied, learned_positions=True
            ),
            layers=(layer,) * config.get_int("n_layer", 12, maximum=base.MAX_LAYERS),
            norm=Norm(config.get_float("layer_norm_epsilon", 1e-5), centred=True),
        )

    def _add_layer(
        self, module: base.ModuleTensors, layer: Layer, sources: base.LayerSources
    ) -> None:
        def get_linear(key: str, name: str, output_size: int, input_size: int) -> TensorView:
            module.add_vector(f"{key}_bias", f"{name}.bias", output_size)
            return module.get_weight(name, input_size, output_size).transpose()

        assert isinstance(layer.ffn, DenseFfn)
        _add_layer_norm(module, "attention_norm", "ln_1")
        _add_layer_norm(module, "ffn_norm", "ln_2")
        up = get_linear("up", "mlp.c_fc", layer.ffn.neuron_count, self.hidden_size)
        down = get_linear("down", "mlp.c_proj", self.hidden_size, layer.ffn.neuron_count)
        qkv = get_linear("qkv", "attn.c_attn", 3 * self.hidden_size, self.hidden_size)
        out = get_linear("out", "attn.c_proj", self.hidden_size, self.hidden_size)
        sources.mixer, sources.ffn = base.MixerSources([qkv], out), base.FfnSources([up], down)

    def _add_outer_weights(self, module: base.ModuleTensors) -> None:
        positions = module.get_weight("wpe", self.architecture.max_context)
        module.set_matrix(TableRole.POSITIONS, positions)
        _add_layer_norm(module, "final_norm", "ln_f")
