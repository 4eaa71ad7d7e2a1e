"""Llama, and the architectures that differ little from it."""

from dataclasses import replace

from flashstream.checkpoint.families.mistral3 import QUERY_SCALING_KEY
from flashstream.checkpoint.gguf.header import Config, GgufHeader
from flashstream.checkpoint.gguf.mappings.base import ArchitectureMapping
from flashstream.checkpoint.gguf.rope import (
    read_log_multiplier,
    read_rope_settings,
    require_one_base,
)

GRANITE_KEYS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def _read_llama(header: GgufHeader) -> Config:
    return {"model_type": "mixtral"} if header.get("expert_count") else {}


def _read_gpt_oss(header: GgufHeader) -> Config:
    require_one_base(header)
    rope = {"truncate": False} | read_rope_settings(header)
    return header.read_window_settings(period=2) | {"rope_scaling": rope}


def _read_mistral3(header: GgufHeader) -> Config:
    yarn = {"mscale": 1, "mscale_all_dim": read_log_multiplier(header)}
    query_scaling = {QUERY_SCALING_KEY: header.get("attention.temperature_scale")}
    return {"rope_scaling": read_rope_settings(header) | yarn | query_scaling}


# In Granite's files, rope.scaling.finetuned says whether RoPE is applied.
_GRANITE = ArchitectureMapping(
    "granite",
    renamed_keys=GRANITE_KEYS,
    required_values={"rope.scaling.finetuned": True},
    permutes_qk=True,
)
MAPPINGS = {
    "arcee": ArchitectureMapping("arcee", permutes_qk=True),
    "gpt-oss": ArchitectureMapping("gpt_oss", _read_gpt_oss),
    "granite": _GRANITE,
    "granitemoe": replace(_GRANITE, model_type="granitemoe"),
    "llama": ArchitectureMapping("llama", _read_llama, permutes_qk=True),
    "mistral3": ArchitectureMapping(
        "ministral3", _read_mistral3, required_values={"expert_count": 0}, permutes_qk=True
    ),
    "olmoe": ArchitectureMapping("olmoe", lambda header: {"norm_topk_prob": False}),
    "phi3": ArchitectureMapping(
        "phi3",
        lambda header: header.read_window_settings(period=0),
        tensor_names={"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
        natively_fused=("attn_qkv.weight",),
    ),
}
