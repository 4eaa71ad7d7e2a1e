"""DeepSeek V4: compressed attention, several residual streams, and hash routing."""

from dataclasses import replace
from typing import ClassVar

from flashstream.architecture import (
    Architecture,
    CompressedAttention,
    DenseFfn,
    HyperStreams,
    Indexer,
    Layer,
    Mixer,
    Pooling,
    Rope,
    RoutedFfn,
    Router,
)
from flashstream.architecture.serialization import SLIDING_ATTENTION
from flashstream.checkpoint.families import base
from flashstream.checkpoint.families.layer_types import read_layer_count
from flashstream.checkpoint.families.rope import read_rope
from flashstream.checkpoint.families.sigmoid_mixture import SigmoidMixture
from flashstream.checkpoint.formats.derived_tensors import (
    ConcatenatedColumns,
    make_constant,
    repeat_elements,
)
from flashstream.checkpoint.formats.tensors import TensorView
from flashstream.checkpoint.settings import Settings
from flashstream.store.layouts import GROUP, LANES
from flashstream.store.roles import TableRole
from flashstream.utils.activations import LIMITED_SILU

INDEXED, POOLED = "compressed_sparse_attention", "heavily_compressed_attention"
LAYER_TYPES_BY_RATIO = {0: SLIDING_ATTENTION, 4: INDEXED, 128: POOLED}
MAX_GROUP_SIZE = 1024  # tokens
_GATE_PREFIXES = {"attention_norm": "attn_hc.", "ffn_norm": "ffn_hc.", "final_norm": "hc_head.hc_"}


def _get_pooling(module: base.ModuleTensors, key: str, pooling: Pooling) -> list[TensorView]:
    width = pooling.input_size // 2
    module.add_norm(f"{key}_norm", "kv_norm", pooling.output_size)
    module.add_vector(f"{key}_biases", "position_bias", pooling.group_size, width)
    return [module.get_weight("kv_proj", width), module.get_weight("gate_proj", width)]


class DeepseekV4(SigmoidMixture):
    class_names = ("DeepseekV4ForCausalLM",)
    defaults: ClassVar = {
        "vocab_size": 129280,
        "moe_intermediate_size": 2048,
        "num_hidden_layers": 43,
        "num_attention_heads": 64,
        "head_dim": 512,
        "num_experts_per_tok": 6,
        "n_routed_experts": 256,
        "routed_scaling_factor": 1.5,
        "max_position_embeddings": 1048576,
        "o_lora_rank": 1024,
        "index_head_dim": 128,
    }
    # From the names in DeepSeek's published files to those of transformers.
    rename_rules: ClassVar = {
        r"^(?:model\.)?embed\.": "embed_tokens.",
        r"^head\.": "lm_head.",
        r"hc_head_": "hc_head.hc_",
        r"\.hc_(attn|ffn)_": r".\1_hc.",
        r"\.attn_norm\.": ".input_layernorm.",
        r"\.ffn_norm\.": ".post_attention_layernorm.",
        r"\.attn\.": ".self_attn.",
        r"\.ffn\.": ".mlp.",
        r"\.indexer\.compressor\.": ".compressor.indexer.",
        r"attn\.indexer\.": "attn.compressor.indexer.",
        r"indexer\.weights_proj": "indexer.scorer.weights_proj",
        r"(self_attn|compressor|indexer)\.norm\.": r"\1.kv_norm.",
        r"\.ape$": ".position_bias",
        r"\.attn_sink$": ".sinks",
        r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.": r".\1_proj.",
        r"\.q_norm\.": ".q_a_norm.",
        r"\.gate\.bias$": ".gate.e_score_correction_bias",
    }
    scoring, bias_settings = "sqrtsoftplus", ()

    def _read_architecture(self, config: Settings) -> Architecture:
        streams = HyperStreams(
            count=config.get_int("hc_mult", 4, maximum=base.MAX_STREAMS),
            sinkhorn_iterations=config.get_int("hc_sinkhorn_iters", 20, maximum=1000),
            epsilon=config.get_float("hc_eps", 1e-6),
        )
        config.get_multiple("hidden_size", GROUP, default=4096)
        return replace(super()._read_architecture(config), streams=streams)

    def _read_layer_rope(self, config: Settings, head_dim: int, is_sliding: bool) -> Rope:
        section = self._get_rope_settings(config)
        if "main" in section:
            section = section.get_section("main" if is_sliding else "compress")
        elif is_sliding:
            section = Settings({"rope_theta": config.get_float("rope_theta", 1e4)}, config.origin)
        else:
            theta = config.get_float("compress_rope_theta", 160000)
            overrides = {"attention_factor": 1, **section.values, "rope_theta": theta}
            section = section.override_keys(overrides)
        default_factor = config.get_int("qk_rope_head_dim", head_dim // 8) / head_dim
        factor = config.get_float("partial_rotary_factor", default_factor)
        outer = Settings({"partial_rotary_factor": factor}, config.origin)
        rope = read_rope(outer, section, head_dim, self._read_max_context(config))
        return replace(rope, interleaved=True)

    def _read_compressed_attention(self, config: Settings, layer_type: str) -> CompressedAttention:
        config.require_value("num_key_value_heads", 1)
        head_dim = config.get_multiple("head_dim", GROUP, base.MAX_HEAD_DIM)
        head_count = config.get_int("num_attention_heads")
        group_count = config.get_int("o_groups", 8)
        config.reject_if(head_count % group_count, "o_groups", group_count)
        mixer = CompressedAttention(
            head_count=head_count,
            head_dim=head_dim,
            query_rank=config.get_int("q_lora_rank", 1024),
            window=config.get_int("sliding_window", 128),
            rope=self._read_layer_rope(config, head_dim, layer_type == SLIDING_ATTENTION),
            out_group_count=group_count,
            out_rank=config.get_multiple("o_lora_rank", GROUP),
        )
        if layer_type == SLIDING_ATTENTION:
            return mixer
        is_indexed = layer_type == INDEXED
        key, default = ("compress_rate_csa", 4) if is_indexed else ("compress_rate_hca", 128)
        default = config.get_section("compress_rates").get_int(layer_type, default)
        group_size = config.get_int(key, default, 2, MAX_GROUP_SIZE)
        pooling = Pooling(head_dim, group_size, gated=True, overlapped=is_indexed)
        if not is_indexed:
            return replace(mixer, pooling=pooling)
        index_dim = config.get_multiple("index_head_dim", LANES, base.MAX_HEAD_DIM)
        config.reject_if(index_dim < mixer.rope.rotary_dim, "index_head_dim")
        top_k = config.get_int("index_topk", 512, maximum=base.MAX_INDEX_TOP_K)
        key_pooling = replace(pooling, output_size=index_dim)
        indexer = Indexer(config.get_int("index_n_heads", 64), key_pooling, top_k, weighted=True)
        return replace(mixer, pooling=pooling, indexer=indexer)

    def _read_all_mixers(self, config: Settings) -> list[CompressedAttention]:
        types = [INDEXED if n > 2 and n % 2 else POOLED for n in range(read_layer_count(config))]
        if (key := "compress_ratios") in config:  # the list also covers the MTP layers
            truncated = config.override_keys({key: config.get_ints(key)[: len(types)]})
            ratios = truncated.get_per_layer(key, types, [*LAYER_TYPES_BY_RATIO])
            types = [LAYER_TYPES_BY_RATIO[ratio] for ratio in ratios]
        types = config.get_per_layer("layer_types", types, [*LAYER_TYPES_BY_RATIO.values()])
        return [self._read_compressed_attention(config, layer_type) for layer_type in types]

    def _read_dense_ffn(self, config: Settings) -> DenseFfn:
        config.require_value("hidden_act", "silu")
        config.require_value("mlp_bias", False)
        return DenseFfn(0, LIMITED_SILU, activation_bound=config.get_float("swiglu_limit", 10))

    def _read_router(self, config: Settings) -> Router:
        config.require_value("n_shared_experts", 1)
        router = super()._read_router(config.override_keys({"n_group": 1, "topk_group": 1}))
        return replace(router, scoring="sqrt_softplus", unnormalized=False)

    def _read_ffns(self, config: Settings) -> list[DenseFfn | RoutedFfn]:
        ffn = self._read_routed_ffn(config)
        ffns = {"hash_moe": replace(ffn, router=replace(ffn.router, hashed=True)), "moe": ffn}
        hashed_count = config.get_int("num_hash_layers", 3, minimum=0)
        types = ["hash_moe" if n < hashed_count else "moe" for n in range(read_layer_count(config))]
        return [ffns[name] for name in config.get_per_layer("mlp_layer_types", types, [*ffns])]

    def _read_mtp_layer(self, config: Settings) -> Layer:
        mixer = self._read_compressed_attention(config, SLIDING_ATTENTION)
        return Layer(mixer, self._read_routed_ffn(config))

    def _add_branch_norm(self, module: base.ModuleTensors, key: str) -> None:
        super()._add_branch_norm(module, key)
        count, prefix = self.architecture.residual_size // self.hidden_size, _GATE_PREFIXES[key]
        sizes = [count] if key == "final_norm" else [count, count, count * count]
        module.add_vector(f"{key}_gates", f"{prefix}fn", sum(sizes), count * self.hidden_size)
        scales = repeat_elements(module.get(f"{prefix}scale", len(sizes)), sizes)
        module.set_vector(f"{key}_gate_scales", *scales)
        module.add_vector(f"{key}_gate_biases", f"{prefix}base", sum(sizes))

    def _add_outer_weights(self, module: base.ModuleTensors) -> None:
        super()._add_outer_weights(module)
        model = self.architecture
        module.set_vector("streams_norm", *make_constant(model.residual_size))
        tables = [
            module.get(f"layers.{index}.mlp.gate.tid2eid", model.vocab_size, ffn.router.top_k)
            for index, ffn in model.routed_ffns.items()
            if ffn.router.hashed
        ]
        if tables:
            module.set_matrix(TableRole.ROUTES, ConcatenatedColumns(tables).as_view())

    def _get_mixer(self, module: base.ModuleTensors, mixer: Mixer) -> base.MixerSources:
        assert isinstance(mixer, CompressedAttention)
        module, rank = module.get_submodule("self_attn"), mixer.query_rank
        module.add_norm("query_latent_norm", "q_a_norm", rank)
        module.set_vector("query_norm", *make_constant(mixer.head_dim))
        module.add_norm("key_norm", "kv_norm", mixer.head_dim)
        module.add_vector("sinks", "sinks", mixer.head_count)
        inputs = [module.get_weight("q_a_proj", rank), module.get_weight("kv_proj", mixer.head_dim)]
        query_size = mixer.head_count * mixer.head_dim
        group_width = query_size // mixer.out_group_count
        groups = module.get_weight("o_a_proj", mixer.output_size, group_width)
        q_b_proj = module.get_weight("q_b_proj", query_size, rank)
        matrices = {
            TableRole.QUERIES: base.MatrixSources([q_b_proj]),
            TableRole.OUT_GROUPS: base.MatrixSources([groups], block_rows=mixer.out_rank),
        }
        out = module.get_weight("o_b_proj", column_count=mixer.output_size)
        if mixer.pooling:
            inputs += _get_pooling(module.get_submodule("compressor"), "pooled", mixer.pooling)
        if indexer := mixer.indexer:
            module = module.get_submodule("compressor.indexer")
            inputs += _get_pooling(module, "index", indexer.key_pooling)
            inputs.append(module.get_weight("scorer.weights_proj", indexer.head_count))
            queries = module.get_weight("q_b_proj", indexer.query_size, rank)
            matrices[TableRole.INDEX_QUERIES] = base.MatrixSources([queries])
        return base.MixerSources(inputs, out, matrices)
