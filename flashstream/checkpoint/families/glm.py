"""GLM-4.5 to 4.7, and with latent attention, GLM-4.7-Flash, GLM-5 and DeepSeek V3.2."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from flashstream.architecture import Indexer, LatentAttention, Mixer, Pooling
from flashstream.checkpoint.families import base
from flashstream.checkpoint.families.deepseek import DeepseekV3
from flashstream.checkpoint.families.layer_types import read_layer_count
from flashstream.checkpoint.families.sigmoid_mixture import SigmoidMixture
from flashstream.checkpoint.formats.derived_tensors import PermutedHeads
from flashstream.checkpoint.formats.tensors import TensorView
from flashstream.checkpoint.settings import Settings
from flashstream.store.layouts import LANES
from flashstream.store.roles import TableRole


class Glm4Moe(SigmoidMixture):
    class_names = ("Glm4MoeForCausalLM",)
    defaults: ClassVar = {
        "vocab_size": 151552,
        "intermediate_size": 10944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "moe_intermediate_size": 1408,
        "num_experts_per_tok": 8,
        "n_routed_experts": 128,
        "partial_rotary_factor": 0.5,
    }
    partial_rotary, bias_settings = True, ("attention_bias",)

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.has_out_bias, self.has_qk_norm = False, config.get_bool("use_qk_norm", False)


class Glm4MoeLite(DeepseekV3):
    class_names: ClassVar[tuple[str, ...]] = ("Glm4MoeLiteForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        **DeepseekV3.defaults,
        "vocab_size": 154880,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "moe_intermediate_size": 1536,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "n_routed_experts": 64,
        "routed_scaling_factor": 1.8,
        "q_lora_rank": 768,
        "v_head_dim": 256,
        "qk_nope_head_dim": 192,
        "n_group": 1,
        "topk_group": 1,
        "num_experts_per_tok": 4,
        "first_k_dense_replace": 1,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
    }

    def _read_ffn_types(self, config: Settings) -> list[str]:
        default = super()._read_ffn_types(config)
        return config.get_per_layer("mlp_layer_types", default, ("dense", "sparse"))


class Glm5(Glm4MoeLite):
    class_names: ClassVar[tuple[str, ...]] = ("GlmMoeDsaForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        **Glm4MoeLite.defaults,
        "hidden_size": 6144,
        "intermediate_size": 12288,
        "moe_intermediate_size": 2048,
        "num_hidden_layers": 78,
        "num_attention_heads": 64,
        "n_routed_experts": 256,
        "routed_scaling_factor": 2.5,
        "q_lora_rank": 2048,
        "num_experts_per_tok": 8,
        "first_k_dense_replace": 3,
        "index_head_dim": 128,
    }
    indexer_rope_interleave = True

    def _read_indexer_types(self, config: Settings) -> list[str]:
        period, layers = config.get_int("index_topk_freq", 1), range(read_layer_count(config))
        offset = config.get_int("index_skip_topk_offset", 2, minimum=0)
        types = ["shared" if max(index - offset + 1, 0) % period else "full" for index in layers]
        if isinstance(pattern := config.get("index_topk_pattern"), str):
            expanded = [{"F": "full", "S": "shared"}.get(letter) for letter in pattern]
            config = config.override_keys({"index_topk_pattern": expanded})
        for key in ("index_topk_pattern", "indexer_types"):
            types = config.get_per_layer(key, types, ("full", "shared"))
        config.reject_if(types[0] == "shared", "indexer_types", types)
        return types

    def _read_all_mixers(self, config: Settings) -> list[LatentAttention]:
        config.require_value("rope_interleave", True)
        config.require_value("indexer_rope_interleave", self.indexer_rope_interleave)
        mixer = self._read_latent_attention(config)
        index_dim = config.get_multiple("index_head_dim", LANES, base.MAX_HEAD_DIM)
        pooling = Pooling(index_dim, group_size=1)
        config.reject_if(not mixer.query_rank, "q_lora_rank")
        config.reject_if(pooling.output_size < mixer.rope.rotary_dim, "index_head_dim")
        top_k = config.get_int("index_topk", 2048, maximum=base.MAX_INDEX_TOP_K)
        indexer = Indexer(config.get_int("index_n_heads", 32), pooling, top_k, weighted=True)
        types, mixer = self._read_indexer_types(config), replace(mixer, indexer=indexer)
        return [replace(mixer, reuses_selection=kind == "shared") for kind in types]

    def _get_mixer(self, module: base.ModuleTensors, mixer: Mixer) -> base.MixerSources:
        assert isinstance(mixer, LatentAttention)
        sources = super()._get_mixer(module, mixer)
        module = module.get_submodule("self_attn.indexer")
        if not (indexer := mixer.active_indexer):  # a GGUF file may have these unused tensors
            unused_names = ("wk", "weights_proj", "wq_b", "k_norm")
            module.ignore_tensors("k_norm.bias", *(f"{name}.weight" for name in unused_names))
            return sources
        head_dim, rotary_dim = indexer.key_pooling.output_size, mixer.rope.rotary_dim

        def get_interleaved(name: str, *shape: int) -> TensorView:
            """Make the indexer's RoPE pairs adjacent, like the attention's. No score changes."""
            view, order = module.get(name, *shape), np.arange(head_dim)
            if self.indexer_rope_interleave:
                return view
            order[:rotary_dim] = np.arange(rotary_dim).reshape(2, -1).T.ravel()
            return PermutedHeads(view.tensor, order).as_view()

        keys = get_interleaved("wk.weight", head_dim, self.hidden_size)
        sources.qkv = [*sources.qkv, keys, module.get_weight("weights_proj", indexer.head_count)]
        queries = get_interleaved("wq_b.weight", indexer.query_size, mixer.query_rank)
        sources.matrices[TableRole.INDEX_QUERIES] = base.MatrixSources([queries])
        module.set_vector("index_norm", get_interleaved("k_norm.weight", head_dim))
        module.set_vector("index_norm_bias", get_interleaved("k_norm.bias", head_dim))
        return sources


class DeepseekV32(Glm5):
    class_names = ("DeepseekV32ForCausalLM",)
    defaults: ClassVar = {
        **DeepseekV3.defaults,
        "max_position_embeddings": 163840,
        "index_head_dim": 128,
        "index_n_heads": 64,
    }
    aliases: ClassVar = {**Glm5.aliases, "num_experts": "n_routed_experts"}
    indexer_rope_interleave = False

    def _read_indexer_types(self, config: Settings) -> list[str]:
        return ["full"] * read_layer_count(config)
