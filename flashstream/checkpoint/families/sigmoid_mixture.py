"""DeepSeek V3's mixture of experts, which GLM and Nemotron also use."""

from dataclasses import replace
from typing import ClassVar

from flashstream.architecture import DenseFfn, Layer, RoutedFfn, Router
from flashstream.checkpoint.families.base import MAX_EXPERTS, ModuleTensors
from flashstream.checkpoint.families.layer_types import read_layer_count
from flashstream.checkpoint.families.mixtures import MAX_TOP_K, Mixture
from flashstream.checkpoint.settings import Settings


class SigmoidMixture(Mixture):
    """Biased sigmoid scores select the experts, and the shared expert has no gate."""

    allows_auto_map = True
    aliases: ClassVar[dict[str, str]] = {"num_local_experts": "n_routed_experts"}
    scoring, shared_expert_name = "sigmoid", "shared_experts"

    def _read_router(self, config: Settings) -> Router:
        config.require_value("scoring_func", self.scoring)
        config.require_value("topk_method", "noaux_tc")
        expert_count = config.get_int("n_routed_experts", maximum=MAX_EXPERTS)
        group_count = config.get_int("n_group", 1, maximum=max(expert_count // 2, 1))
        top_k_groups = config.get_int("topk_group", 1, maximum=group_count)
        config.reject_if(expert_count % group_count, "n_group")
        max_top_k = min(expert_count // group_count * top_k_groups, MAX_TOP_K)
        is_normalized = config.get_bool("norm_topk_prob", "norm_topk_prob" not in config.null_keys)
        return Router(
            expert_count=expert_count,
            top_k=config.get_int("num_experts_per_tok", maximum=max_top_k),
            unnormalized=not is_normalized,
            scoring=self.scoring,
            scale=config.get_float("routed_scaling_factor", 1),
            group_count=group_count,
            top_k_groups=top_k_groups,
        )

    def _read_expert(self, config: Settings) -> DenseFfn:
        neuron_count = config.get_int("moe_intermediate_size")
        return replace(self._read_dense_ffn(config), neuron_count=neuron_count)

    def _read_shared_expert(self, config: Settings) -> DenseFfn | None:
        expert = self._read_expert(config)
        count = config.get_int("n_shared_experts", 1, minimum=0, maximum=64)
        return replace(expert, neuron_count=count * expert.neuron_count) if count else None

    def _read_ffn_types(self, config: Settings) -> list[str]:
        dense_count = config.get_int("first_k_dense_replace", 1, minimum=0)
        return ["dense" if n < dense_count else "sparse" for n in range(read_layer_count(config))]

    def _read_ffns(self, config: Settings) -> list[DenseFfn | RoutedFfn]:
        config.require_value("moe_layer_freq", 1)
        dense, routed = self._read_dense_ffn(config), self._read_routed_ffn(config)
        return [dense if kind == "dense" else routed for kind in self._read_ffn_types(config)]

    def _read_mtp_layer(self, config: Settings) -> Layer | None:
        return Layer(self._read_all_mixers(config)[0], self._read_routed_ffn(config))

    def _add_gate_vectors(self, module: ModuleTensors, ffn: RoutedFfn) -> None:
        if not ffn.router.hashed:
            expert_count = ffn.router.expert_count
            module.add_vector("choice_bias", "gate.e_score_correction_bias", expert_count)
