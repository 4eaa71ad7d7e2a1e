"""Qwen4: Qwen3.5 with several residual streams, indexed attention and n-gram embeddings."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import batched, count, takewhile
from math import isqrt
from typing import Any, ClassVar

from flashstream.architecture import (
    Architecture,
    Attention,
    Convolution,
    DeltaNet,
    GatedStreams,
    Indexer,
    Layer,
    NgramEmbedding,
    Pooling,
)
from flashstream.architecture.serialization import FULL_ATTENTION
from flashstream.checkpoint.families.base import (
    MAX_HEAD_DIM,
    MAX_INDEX_TOP_K,
    MAX_KERNEL_SIZE,
    MAX_STREAMS,
    LayerSources,
    ModuleTensors,
)
from flashstream.checkpoint.families.qwen3_5 import Qwen35, Qwen35Moe
from flashstream.checkpoint.formats.tensor_index import TensorIndex
from flashstream.checkpoint.formats.tensors import TensorView
from flashstream.checkpoint.settings import Settings
from flashstream.errors import CheckpointError
from flashstream.store.layouts import GROUP, LANES, round_up
from flashstream.store.roles import GATE_ROLES, TableRole

MULTIPLIERS_KEY = "ple_multipliers"  # not in transformers: a GGUF file has them in its header
MAX_NGRAM_ROWS = 1 << 27  # per head
_GATE_MODULES = {
    "attention_norm": "attn_hyper_connection",
    "ffn_norm": "mlp_hyper_connection",
    "final_norm": "hyper_connection_mixer",
}


def generate_primes(start: int) -> Iterator[int]:
    return (n for n in count(max(start, 2)) if all(n % d for d in range(2, isqrt(n) + 1)))


def _read_ngrams(config: Settings, residual_size: int) -> Iterator[NgramEmbedding]:
    """Yield successive layers' n-gram embeddings. `complete_architecture` sets the multipliers."""
    ngram_size = config.get_int("ngram_size", 3, minimum=2, maximum=8)
    head_count = (ngram_size - 1) * config.get_int("heads_per_ngram", 8, maximum=64)
    size = config.get_multiple("ple_embed_dim", head_count, default=config.get_int("hidden_size"))
    if isinstance(eos_tokens := config.get("eos_token_id"), list) and eos_tokens:
        config = config.override_keys({"eos_token_id": eos_tokens[0]})
    boundary_token = config.get_int("eos_token_id", -1, minimum=0)
    kernel_size = config.get_int("ple_conv_kernel_size", 4, 2, MAX_KERNEL_SIZE)
    convolution = Convolution(residual_size, kernel_size, dilation=ngram_size)
    base_size = config.get_int("ngram_vocab_size_base", 20_000_000, maximum=MAX_NGRAM_ROWS)
    multipliers = tuple(config.get_ints(MULTIPLIERS_KEY)) or (1,) * ngram_size
    for table_sizes in batched(generate_primes(base_size), head_count):
        head_dim = size // head_count
        yield NgramEmbedding(multipliers, table_sizes, head_dim, boundary_token, convolution)


class Qwen4(Qwen35):
    class_names: ClassVar[tuple[str, ...]] = ("Qwen4ForCausalLM", "Qwen4ForConditionalGeneration")
    defaults: ClassVar[dict[str, Any]] = {
        **Qwen35Moe.defaults,
        "partial_rotary_factor": 1,
        "indexer_n_heads": 16,
        "indexer_head_dim": 256,
    }
    allows_auto_map = True

    def _read_architecture(self, config: Settings) -> Architecture:
        self._row_alignment = config.get_int("make_ngram_vocab_size_divisible_by", 128)
        self._has_multipliers = MULTIPLIERS_KEY in config
        config.get_multiple("hidden_size", GROUP)
        rank = config.get_multiple("hc_lowrank", LANES, default=320)
        streams = GatedStreams(config.get_int("hc_count", 4, 2, MAX_STREAMS), rank)
        model = replace(super()._read_architecture(config), streams=streams)
        layers, ngrams = list(model.layers), _read_ngrams(config, model.residual_size)
        for layer_id in sorted(set(config.get_ints("ple_layer_ids"))):  # one-based
            config.reject_if(not 0 < layer_id <= len(layers), "ple_layer_ids")
            layers[layer_id - 1] = replace(layers[layer_id - 1], ngrams=next(ngrams))
        return replace(model, layers=tuple(layers))

    def _read_attention(self, config: Settings) -> Attention:
        attention = super()._read_attention(config)
        config.require_value("indexer_kv_heads", 1)
        config.get_multiple("head_dim", LANES)
        ratio = config.get_int("indexer_compress_ratio", 4, maximum=1024)
        index_dim = config.get_multiple("indexer_head_dim", LANES, MAX_HEAD_DIM)
        is_too_narrow = attention.rope and attention.rope.rotary_dim > index_dim
        config.reject_if(is_too_narrow, "indexer_head_dim")
        top_k = config.get_multiple("indexer_budget", ratio, MAX_INDEX_TOP_K * ratio, 2048) // ratio
        indexer = Indexer(config.get_int("indexer_n_heads"), Pooling(index_dim, ratio), top_k)
        return replace(attention, indexer=indexer)

    def _read_mixers(self, config: Settings, attention: Attention) -> list[Attention | DeltaNet]:
        gate = config.get("output_gate_type", "silu")
        config.reject_if(gate not in ("silu", "sigmoid"), "output_gate_type")
        config = config.map_list_values("layer_types", {"indexed_attention": FULL_ATTENTION})
        return [
            replace(mixer, gate_activation=gate) if isinstance(mixer, DeltaNet) else mixer
            for mixer in super()._read_mixers(config, attention)
        ]

    def _add_multipliers(self, tensors: TensorIndex, index: int, layer: Layer) -> Layer:
        if not layer.ngrams or self._has_multipliers:
            return layer
        prefix, ngrams = f"layers.{index}.ple.ple_embedding.", layer.ngrams
        sizes = tensors.read_integers(f"{prefix}ngram_heads_vocab_sizes", len(ngrams.table_sizes))
        if sizes != ngrams.table_sizes:
            raise CheckpointError(
                f"{tensors.path}: the n-gram tables' sizes are {sizes}, but the config implies "
                f"{ngrams.table_sizes}; use the config.json that came with these weights"
            )
        tensors.ignore(f"{prefix}ngram_heads_offsets")
        multipliers = tensors.read_integers(f"{prefix}layer_multipliers", len(ngrams.multipliers))
        return replace(layer, ngrams=replace(ngrams, multipliers=multipliers))

    def complete_architecture(self, tensors: TensorIndex) -> None:
        layers = enumerate(self.architecture.layers)
        completed = tuple(self._add_multipliers(tensors, index, layer) for index, layer in layers)
        self.architecture = replace(self.architecture, layers=completed)
        super().complete_architecture(tensors)

    def _add_branch_norm(self, module: ModuleTensors, key: str) -> None:
        streams, size = self.architecture.streams, self.architecture.residual_size
        assert isinstance(streams, GatedStreams)
        module, (down_role, up_role) = module.get_submodule(_GATE_MODULES[key]), GATE_ROLES[key]
        module.add_norm(key, "hc_norm", size)
        (norm,) = module.output.vectors[key]
        module.set_vector(key, norm.map(lambda values: values / streams.count))
        rows = [module.get_weight("input_mix_weight_down", streams.rank, size)]
        if key != "final_norm":
            rows.append(module.get_weight("block_inject_weight", streams.count, size))
        module.set_matrix(down_role, *rows)
        module.set_matrix(up_role, module.get_weight("input_mix_weight_up", size, streams.rank))

    def _get_qkv(self, module: ModuleTensors, mixer: Attention) -> list[TensorView]:
        assert mixer.indexer
        qkv, module = super()._get_qkv(module, mixer), module.get_submodule("indexer")
        query_size, key_size = mixer.indexer.query_size, mixer.indexer.key_pooling.output_size
        module.add_norm("index_query_norm", "q_layernorm", key_size)
        module.add_norm("index_norm", "k_layernorm", key_size)
        sizes = {"index_qk_proj": query_size + key_size}
        if "index_q_proj.weight" in module:  # the layout of GGUF files
            sizes = {"index_q_proj": query_size, "index_k_proj": key_size}
        return qkv + [module.get_weight(name, size) for name, size in sizes.items()]

    def _get_ngram_table(self, module: ModuleTensors, ngrams: NgramEmbedding) -> list[TensorView]:
        """Accept one tensor or several shards, with padding rows at the end."""
        tensors, name = module.index, f"{module.prefix}ple_embedding.ngram_embedding"
        if "embed_tokens_per_layer.weight" in tensors:  # its name in GGUF files
            name = "embed_tokens_per_layer"
        shards = takewhile(tensors.__contains__, (f"{name}.shard_{n}.weight" for n in count()))
        min_row_count, names = sum(ngrams.table_sizes), [*shards] or [f"{name}.weight"]
        default = round_up(min_row_count, self._row_alignment)
        table = [tensors.get(n, tensors.get_row_count(n, default), ngrams.head_dim) for n in names]
        if sum(shard.row_count for shard in table) < min_row_count:
            raise CheckpointError(f"{tensors.path} lacks some shards of {name}")
        return table

    def _add_layer(self, module: ModuleTensors, layer: Layer, sources: LayerSources) -> None:
        super()._add_layer(module, layer, sources)
        if ngrams := layer.ngrams:
            module, size = module.get_submodule("ple"), self.architecture.residual_size
            taps = module.get_weight("conv1d", size, ngrams.convolution.kernel_size)
            module.set_vector("ngram_taps", taps.transpose())
            for key, name in {"key": "key", "query": "query", "convolution": "conv"}.items():
                module.add_norm(f"ngram_{key}_norm", f"norm_{name}", size)
            keys = module.get_weight("key_proj", size, ngrams.embedding_size)
            values = module.get_weight("value_proj", column_count=ngrams.embedding_size)
            module.set_matrix(TableRole.NGRAM_IN, keys, values)
            module.set_matrix(TableRole.NGRAMS, *self._get_ngram_table(module, ngrams))


class Qwen4Moe(Qwen4, Qwen35Moe):
    class_names = tuple(
        f"Qwen4{kind}For{task}"
        for kind in ("Moe", "Exp")
        for task in ("CausalLM", "ConditionalGeneration")
    )
    defaults: ClassVar = {**Qwen4.defaults, "indexer_n_heads": 4, "norm_topk_prob": True}
    default_expert_count, default_top_k, supports_norm_topk_prob = 512, 10, True
