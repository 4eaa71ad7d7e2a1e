"""Qwen, from 2 to 4."""

from dataclasses import replace
from itertools import accumulate, compress, islice

from flashstream.architecture.serialization import FULL_ATTENTION, LINEAR_ATTENTION
from flashstream.checkpoint.families.qwen3_5 import CYCLED_KEY
from flashstream.checkpoint.families.qwen4 import MAX_NGRAM_ROWS, MULTIPLIERS_KEY, generate_primes
from flashstream.checkpoint.gguf.header import Config, GgufHeader, Key
from flashstream.checkpoint.gguf.mappings.base import ArchitectureMapping
from flashstream.checkpoint.gguf.mappings.experts import SOFTMAX
from flashstream.checkpoint.gguf.tensor_names import NameMap, map_recurrent_names

_RATIOS_KEY, _TABLE_SIZES_KEY = "attention.compress_ratios", "ple.head_vocab_sizes"
_ROUTING = {Key.SCORING: SOFTMAX, "expert_weights_norm": True, "norm_top_k_prob": True}


def _read_delta_nets(header: GgufHeader) -> Config:
    head_dim = header.get_int("ssm.inner_size") // header.get_int("ssm.time_step_rank")
    mask = header.get_tensor_mask("ssm_a")
    types = [LINEAR_ATTENTION if is_linear else FULL_ATTENTION for is_linear in mask]
    # Value heads keep their order where the converter leaves ssm_ba as Qwen3-Next has it.
    cycled = header.get_bool("ssm.v_head_reordered", not header.has_layer_tensor("ssm_ba.weight"))
    return {"linear_value_head_dim": head_dim, "layer_types": types, CYCLED_KEY: cycled}


def _read_first_table_size(header: GgufHeader, head_count: int) -> int:
    """Check that the tables are contiguous, with consecutive primes as their sizes."""
    sizes = header.get_ints(_TABLE_SIZES_KEY)
    header.reject_if(not sizes or not 0 < sizes[0] <= MAX_NGRAM_ROWS, _TABLE_SIZES_KEY)
    header.require_value(_TABLE_SIZES_KEY, list(islice(generate_primes(sizes[0]), head_count)))
    header.require_value("ple.head_offsets", list(accumulate(sizes[:-1], initial=0)))
    return sizes[0]


def _read_ngrams(header: GgufHeader) -> Config:
    if not (layers := header.get_ints("ple.layers")):
        return {}
    header.reject_if(len(layers) > 1, "ple.layers")  # the file has only one table
    ngram_size = header.get_int("ple.ngram_size", minimum=2, maximum=8)
    heads_per_ngram = header.get_int("ple.heads_per_ngram", maximum=64)
    head_count = (ngram_size - 1) * heads_per_ngram
    multipliers = header.get_ints("ple.layer_multipliers")
    header.reject_if(len(multipliers) != ngram_size, "ple.layer_multipliers")
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ngram_size": ngram_size,
        "heads_per_ngram": heads_per_ngram,
        "ple_embed_dim": head_count * header.get_int("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": header.get_int("ple.conv_kernel"),
        "eos_token_id": header.get_int("ple.eos_token_id", -1, minimum=0),
        "ngram_vocab_size_base": _read_first_table_size(header, head_count),
        MULTIPLIERS_KEY: multipliers,
    }


def _read_qwen4(header: GgufHeader) -> Config:
    attention_mask = header.get_tensor_mask("attn_output.weight")
    ratios = set(compress(header.get_layer_ints(_RATIOS_KEY), attention_mask))
    header.reject_if(len(ratios) != 1 or 0 in ratios, _RATIOS_KEY)  # 0 disables a layer's indexer
    config = {"indexer_compress_ratio": ratios.pop(), "output_gate_type": "sigmoid"}
    if not header.get("expert_count"):
        config["model_type"] = "qwen4_text"
    return _read_delta_nets(header) | _read_ngrams(header) | config


def _map_stream_gate_names(gguf_name: str, module: str) -> NameMap:
    return {
        f"{gguf_name}_norm": f"{module}.hc_norm",
        f"{gguf_name}_down": f"{module}.input_mix_weight_down",
        f"{gguf_name}_up": f"{module}.input_mix_weight_up",
        f"{gguf_name}_inject": f"{module}.block_inject_weight",
    }


_QWEN35 = ArchitectureMapping(
    "qwen3_5_text",
    _read_delta_nets,
    renamed_keys={
        "full_attention_interval": "full_attention_interval",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    },
    required_values=_ROUTING,
    tensor_names={
        **map_recurrent_names("linear_attn"),
        "ssm_dt": "linear_attn.dt_bias",  # as Ollama names it
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_in": "linear_attn.in_proj_qkvz",
        "ssm_ba": "linear_attn.in_proj_ba",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
    },
    bundled_prefixes=("v.", "mm.", "mtp."),  # in Ollama's files
    norms_without_offset=("ssm_norm",),
)
_QWEN4 = replace(
    _QWEN35,
    model_type="qwen4_exp_text",
    read_settings=_read_qwen4,
    renamed_keys={
        **_QWEN35.renamed_keys,
        "hyper_connection.count": "hc_count",
        "hyper_connection.low_rank": "hc_lowrank",
        "attention.indexer.head_count": "indexer_n_heads",
        "attention.indexer.key_length": "indexer_head_dim",
        "attention.indexer.top_k": "indexer_budget",
    },
    custom_keys=("embedding_length_out",),  # it spans all streams
    tensor_names={
        **_QWEN35.tensor_names,
        **_map_stream_gate_names("hc_attn", "attn_hyper_connection"),
        **_map_stream_gate_names("hc_ffn", "mlp_hyper_connection"),
        **_map_stream_gate_names("output_hc", "hyper_connection_mixer"),
        **_map_stream_gate_names("nextn.hc_head", "hyper_connection_mixer"),
        **{f"indexer.{n}_proj": f"self_attn.indexer.index_{n}_proj" for n in "qk"},
        **{f"indexer.{n}_norm": f"self_attn.indexer.{n}_layernorm" for n in "qk"},
        **{f"ple_{n}": f"ple.{n}_proj" for n in ("key", "value")},
        **{f"ple_{n}": f"ple.{n}" for n in ("conv1d", "norm_key", "norm_query", "norm_conv")},
    },
)
MAPPINGS = {
    "qwen2": ArchitectureMapping("qwen2"),
    "qwen3": ArchitectureMapping("qwen3"),
    "qwen3moe": ArchitectureMapping("qwen3_moe", required_values=_ROUTING),
    "qwen3next": replace(_QWEN35, model_type="qwen3_next"),
    "qwen35": _QWEN35,
    "qwen35moe": replace(_QWEN35, model_type="qwen3_5_moe_text"),
    "qwen4exp": _QWEN4,
}
