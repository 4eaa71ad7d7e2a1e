"""DeepSeek V3 and Kimi K2: multi-head latent attention."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from flashstream.architecture import LatentAttention, Mixer
from flashstream.checkpoint.families import base
from flashstream.checkpoint.families.layer_types import read_layer_count
from flashstream.checkpoint.families.rope import compute_yarn_scale
from flashstream.checkpoint.families.sigmoid_mixture import SigmoidMixture
from flashstream.checkpoint.settings import Settings
from flashstream.store.layouts import GROUP, LANES
from flashstream.store.roles import TableRole


def _get_up_projections(module: base.ModuleTensors, mixer: LatentAttention) -> base.Matrices:
    """Return the per-head projections of queries into the latent space, and of values out of it."""
    head_count, latent_size = mixer.head_count, mixer.latent_size
    if "k_b_proj.weight" in module:  # the layout of GGUF files
        keys = [module.get("k_b_proj.weight", head_count, latent_size, mixer.nope_dim)]
        values = [module.get("v_b_proj.weight", head_count, mixer.value_dim, latent_size)]
    else:
        row_count = head_count * (mixer.nope_dim + mixer.value_dim)
        fused = module.get_weight("kv_b_proj", row_count, latent_size)
        parts = fused.split_rows(mixer.nope_dim, mixer.value_dim)
        keys, values = [part.transpose() for part in parts[::2]], parts[1::2]
    return {
        TableRole.LATENT_QUERIES: base.MatrixSources(keys, block_rows=latent_size),
        TableRole.LATENT_VALUES: base.MatrixSources(values, block_rows=mixer.value_dim),
    }


class DeepseekV3(SigmoidMixture):
    class_names: ClassVar[tuple[str, ...]] = (
        "DeepseekV3ForCausalLM",
        "KimiK25ForConditionalGeneration",
        "Kimi_K25ForConditionalGeneration",
    )
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "n_routed_experts": 256,
        "routed_scaling_factor": 2.5,
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "qk_nope_head_dim": 128,
        "n_group": 8,
        "topk_group": 4,
        "num_experts_per_tok": 8,
        "first_k_dense_replace": 3,
        "max_position_embeddings": 4096,
    }
    # transformers saves Kimi K2.5's layers under the name that its vision encoder has for them.
    rename_rules: ClassVar = {r"^(language_model\.model)\.blocks\.": r"\1.layers."}
    bias_settings = ()

    def _read_latent_attention(self, config: Settings) -> LatentAttention:
        config.require_value("attention_bias", False)
        rotary_dim = config.get_multiple("qk_rope_head_dim", LANES, base.MAX_HEAD_DIM)
        nope_dim = config.get_multiple("qk_nope_head_dim", GROUP, base.MAX_HEAD_DIM)
        kv_rank = config.get_multiple("kv_lora_rank", GROUP, base.MAX_HEAD_DIM)
        value_dim = config.get_multiple("v_head_dim", GROUP, base.MAX_HEAD_DIM)
        rope, section = self._read_rope(config, rotary_dim), self._get_rope_settings(config)
        scale = (nope_dim + rotary_dim) ** -0.5
        if rope.parameters["rope_type"] != "default" and section.get("mscale_all_dim"):
            scale *= compute_yarn_scale(*map(section.get_float, ("factor", "mscale_all_dim"))) ** 2
        interleaved = config.get_bool("rope_interleave", "rope_interleave" not in config.null_keys)
        rope = replace(rope, interleaved=interleaved)
        head_count = config.get_int("num_attention_heads")
        query_rank = config.get_int("q_lora_rank", minimum=0)
        return LatentAttention(head_count, query_rank, kv_rank, nope_dim, value_dim, scale, rope)

    def _read_all_mixers(self, config: Settings) -> Sequence[LatentAttention]:
        return [self._read_latent_attention(config)] * read_layer_count(config)

    def _get_mixer(self, module: base.ModuleTensors, mixer: Mixer) -> base.MixerSources:
        assert isinstance(mixer, LatentAttention)
        module, rank = module.get_submodule("self_attn"), mixer.query_rank
        queries = module.get_weight("q_b_proj" if rank else "q_proj", mixer.query_size, rank)
        parts = queries.split_rows(mixer.nope_dim, mixer.rope.rotary_dim)
        inputs, matrices = [*parts[::2], *parts[1::2]], _get_up_projections(module, mixer)
        module.add_norm("latent_norm", "kv_a_layernorm", mixer.latent_size)
        if rank:
            matrices[TableRole.QUERIES] = base.MatrixSources(inputs)
            inputs = [module.get_weight("q_a_proj", rank)]
            module.add_norm("query_latent_norm", "q_a_layernorm", rank)
        latents = module.get_weight("kv_a_proj_with_mqa", mixer.cached_size)
        out = module.get_weight("o_proj", column_count=mixer.output_size)
        return base.MixerSources([*inputs, latents], out, matrices)
