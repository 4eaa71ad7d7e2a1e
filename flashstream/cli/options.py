"""Options that several commands share."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from flashstream.errors import FlashStreamError
from flashstream.systems import machine
from flashstream.utils.paths import expand_user_path
from flashstream.utils.sizes import parse_size

if TYPE_CHECKING:
    from flashstream.planning.options import PlanOptions


class DeviceChoice(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


class QuantChoice(StrEnum):
    none = "none"
    q8 = "q8"
    q4 = "q4"


def make_path_argument(description: str) -> Any:
    return Argument(help=description, parser=expand_user_path)


def make_path_option(description: str) -> Any:
    return Option(help=description, parser=expand_user_path)


def complete_model_names() -> list[str]:
    """List the library's names for shell completion."""
    from flashstream.library.entries import list_entries

    return [name for entry in list_entries() for name in entry.names]


def _make_model_argument(description: str) -> Any:
    return Argument(help=description, autocompletion=complete_model_names)


_PATH_KINDS = "a store, a GGUF file or a checkpoint"
AnyModel = Annotated[
    str, _make_model_argument(f"A name in the library or on Hugging Face, {_PATH_KINDS}.")
]
LocalModel = Annotated[str, _make_model_argument(f"A name in the library, {_PATH_KINDS}.")]
AnyQuant = Annotated[
    str | None,
    Option(help="At most these bits: none, q8 (the default) or q4. Or a GGUF file's, as Q4_K_M."),
]
Draft = Annotated[
    str | None,
    Option(
        help="A small model with the same vocabulary, to draft tokens with. The store keeps it."
    ),
]
Memory = Annotated[
    str | None, Option(help="For the whole process, such as 700M. Default: 90% of what is free.")
]
Context = Annotated[int | None, Option(help="In tokens. Default: the largest that fits.")]
Threads = Annotated[int | None, Option(min=1, help="Default: one for each performance core.")]
Mirrors = Annotated[
    list[Path] | None,
    make_path_option(
        "A directory on another drive, to copy streamed weights to and read from. Repeatable."
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]

NoDraft = Annotated[bool, Option("--no-draft", help="One token for each pass.")]
Raw = Annotated[bool, Option("--raw", help="Skip the chat template.")]
Exact = Annotated[bool, Option("--exact", help="Never skip a neuron or an expert that counts.")]
MaxKl = Annotated[
    float | None, Option(min=0, help="The KL divergence that skipping may cost. Default: 0.005.")
]
Quant = Annotated[
    QuantChoice, Option(help="At most this many bits. none keeps the checkpoint's values.")
]


@dataclass(frozen=True)
class LoadFlags:
    """The flags that load a model on the CPU."""

    memory: Memory = None
    context: Context = None
    threads: Threads = None
    exact: Exact = False
    max_kl: MaxKl = None
    no_draft: NoDraft = False
    kv_bits: Annotated[int, Option(help="16, or 8 to halve the KV cache at a small loss.")] = 16
    mirror: Mirrors = None

    @property
    def budget(self) -> int | None:
        """`--memory` in bytes, or None if it was omitted."""
        return parse_size(self.memory) if self.memory else None

    def to_planner_options(self) -> "PlanOptions":
        """Validate the flags, and fill in this machine's defaults."""
        from flashstream.planning.options import DEFAULT_MAX_KL, PlanOptions

        if self.exact and self.max_kl:
            raise FlashStreamError("--exact and --max-kl contradict each other")
        return PlanOptions(
            budget=parse_size(self.memory) if self.memory else machine.get_default_budget(),
            threads=self.threads or machine.get_default_thread_count(),
            context=self.context,
            max_kl=0 if self.exact else DEFAULT_MAX_KL if self.max_kl is None else self.max_kl,
            draft=not self.no_draft,
            kv_bits=self.kv_bits,
            device="cpu",
        )


@dataclass(frozen=True)
class RunFlags(LoadFlags):
    """Adds the flags of the commands that generate: the GPU, a draft model and the prompt cache."""

    quant: AnyQuant = None
    draft: Draft = None
    device: Annotated[
        DeviceChoice,
        Option(envvar="FLASHSTREAM_DEVICE", help="auto takes a GPU that beats the CPU in a trial."),
    ] = DeviceChoice.auto
    vram: Annotated[
        str | None, Option(help="GPU memory to use, such as 4G. Default: 90% of the free.")
    ] = None
    prompt_cache: Annotated[
        Path | None, make_path_option("A directory that keeps prompts across restarts.")
    ] = None
    prompt_cache_size: Annotated[str, Option(help="The prompt cache's size limit.")] = "4G"


@dataclass(frozen=True)
class GenerationFlags:
    """The flags for generation. None selects the model's default."""

    system: Annotated[str | None, Option(help="The system message.")] = None
    think: Annotated[
        bool | None, Option("--think/--no-think", help="Reasoning first. Default: the template's.")
    ] = None
    max_tokens: Annotated[int | None, Option(min=0, help="The longest answer.")] = None
    temperature: Annotated[
        float | None, Option(help="0 is greedy. Default: the model's, or 0.")
    ] = None
    top_p: Annotated[float | None, Option(help="Sample from this much of the probability.")] = None
    top_k: Annotated[int | None, Option(help="Sample from this many tokens.")] = None
    min_p: Annotated[
        float | None, Option(help="Drop tokens under this fraction of the top probability.")
    ] = None
    repetition_penalty: Annotated[
        float | None, Option(help="Above 1 discourages tokens already seen.")
    ] = None
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None

    @property
    def sampling(self) -> dict[str, float | None]:
        """The keyword arguments of `Model.resolve_sampling`."""
        names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed")
        return {name: getattr(self, name) for name in names}
