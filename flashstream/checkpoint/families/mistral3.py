"""Ministral 3: Mistral, with queries that are scaled up past the original context length."""

from dataclasses import replace
from typing import ClassVar

from flashstream.architecture import Architecture, Attention, QueryScaling
from flashstream.checkpoint.families.dense import Mistral
from flashstream.checkpoint.families.layer_types import read_sliding_layers
from flashstream.checkpoint.families.rope import ORIGINAL_CONTEXT_KEY
from flashstream.checkpoint.settings import Settings

QUERY_SCALING_KEY = "llama_4_scaling_beta"


class Ministral3(Mistral):
    class_names = ("Ministral3ForCausalLM", "Mistral3ForConditionalGeneration")
    defaults: ClassVar = {
        **Mistral.defaults,
        "vocab_size": 131072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16,
            "mscale": 1,
            "mscale_all_dim": 1,
            ORIGINAL_CONTEXT_KEY: 16384,
            QUERY_SCALING_KEY: 0.1,
        },
    }

    def _read_architecture(self, config: Settings) -> Architecture:
        model, rope = super()._read_architecture(config), self._get_rope_settings(config)
        if not rope.get(QUERY_SCALING_KEY):
            return model
        period = rope.get_int(ORIGINAL_CONTEXT_KEY, model.max_context)
        return replace(model, query_scaling=QueryScaling(rope.get_float(QUERY_SCALING_KEY), period))

    def _read_mixers(self, config: Settings, attention: Attention) -> list[Attention]:
        return read_sliding_layers(config, attention)
