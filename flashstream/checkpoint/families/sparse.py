"""Models trained for activation sparsity: ProSparse, Bamboo and TurboSparse-Mistral."""

from dataclasses import replace

from flashstream.architecture import DenseFfn
from flashstream.checkpoint.families.dense import Mistral
from flashstream.checkpoint.families.llama import Llama
from flashstream.checkpoint.settings import Settings
from flashstream.utils.activations import DRELU, FATRELU


class ProSparse(Llama):
    class_names = ("SparseLlamaForCausalLM",)
    allows_auto_map = True

    def _read_dense_ffn(self, config: Settings) -> DenseFfn:
        if config.get("hidden_act") != FATRELU:
            return super()._read_dense_ffn(config)
        bound = config.get_float("hidden_act_param") if config.get("hidden_act_param") else 0.0
        return DenseFfn(config.get_int("intermediate_size", 11008), FATRELU, activation_bound=bound)


class Bamboo(Mistral):
    """TurboSparse's checkpoints also hold predictors, which only approximate this FFN."""

    class_names = ("BambooForCausalLM",)
    allows_auto_map = True

    def _read_dense_ffn(self, config: Settings) -> DenseFfn:
        ffn = super()._read_dense_ffn(config)
        config.reject_if(ffn.activation != "relu", "hidden_act", ffn.activation)
        return replace(ffn, activation=DRELU)
