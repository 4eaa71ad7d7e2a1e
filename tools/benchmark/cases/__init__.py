"""The cases. Each is a function of the runner that yields rows, imported only when it is run."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import NamedTuple

from tools.benchmark.report import Rows
from tools.benchmark.runner import Runner


class Case(NamedTuple):
    function: str  # as module:name, in this package
    summary: str
    required_settings: tuple[str, ...] = ()  # settings that have no default

    def load(self) -> Callable[[Runner], Rows]:
        return resolve_name(f"{__name__}.{self.function}")


CASES = {
    "decode": Case("speed:benchmark_decode", "Decode speed, in half the memory and uncapped"),
    "slow-disk": Case("speed:benchmark_slow_disk", "Decode speed, in half the memory at 500 MB/s"),
    "four-bits": Case("speed:benchmark_four_bits", "Decode speed at 4 bits"),
    "long-context": Case("speed:benchmark_long_context", "Decode speed after 4,096 tokens"),
    "prefill": Case("speed:benchmark_prefill", "Prefill speed for 400 tokens"),
    "resident": Case(
        "kernels:benchmark_resident", "GGUF files in RAM, beside the peers", ("llama_cpp",)
    ),
    "deep": Case("kernels:benchmark_deep", "The same after 8,192 tokens", ("llama_cpp",)),
    "drafted": Case("kernels:benchmark_drafted", "The time of a pass of 8 tokens", ("llama_cpp",)),
    "compilation": Case("kernels:benchmark_compilation", "A first run's compiling", ("llama_cpp",)),
    "sweep": Case("sweep:benchmark_sweep", "Decode speed against the budget; draws WORK/sweep.svg"),
    "limit": Case(
        "overheads:benchmark_limit", "The fraction of the hardware's limit that decoding reaches"
    ),
    "overheads": Case(
        "overheads:benchmark_overheads", "Start-up time, and memory beyond the weights"
    ),
    "quarter": Case("quarter:benchmark_quarter", "The synthetic 30B in 5 GiB", ("llama_cpp",)),
    "quarter-peers": Case(
        "quarter:benchmark_capped_peers", "The peers on that, in 5 GiB", ("llama_cpp",)
    ),
    "overlap": Case("overlap:benchmark_overlap", "The next three, on paced disks; needs 24 GiB"),
    "overlap-30b": Case("overlap:benchmark_30b", "The 30B's share of its limit, mirror and turns"),
    "overlap-wide": Case("overlap:benchmark_wide", "The wide shape's share of its limit"),
    "overlap-moe": Case("overlap:benchmark_moe", "Granite's share of its limit, mirror and turns"),
    "replay": Case("replay:benchmark_replay", "A model of eight cores, from recorded tokens"),
    "bookkeeping": Case(
        "quarter:benchmark_bookkeeping", "Where a token's time goes, on both synthetic shapes"
    ),
    "readers": Case(
        "readers:benchmark_readers", "The portable reader beside native AIO, under the caps"
    ),
    "routing": Case(
        "routing:benchmark_routing", "How often experts miss, under each policy of eviction"
    ),
    "prediction": Case(
        "prediction:benchmark_prediction", "Recall and precision of the predicted experts that miss"
    ),
    "tiers": Case("routing:benchmark_tiers", "Disk reads of VRAM and RAM, beside one cache's"),
    "plan": Case("forecasts:benchmark_forecasts", "The error of `flashstream plan`"),
    "quality": Case(
        "quality:benchmark_quantizations", "KL divergence of each quantisation", ("text",)
    ),
    "gguf": Case(
        "quality:benchmark_imported_ggufs", "Fidelity of imported GGUFs", ("text", "llama_cpp")
    ),
    "families": Case("families:benchmark_families", "Decode and conversion speed of each family"),
    "formats": Case("conversion:benchmark_formats", "Conversion speed of each checkpoint format"),
    "gguf-speed": Case("conversion:benchmark_gguf_speed", "Conversion speed of each GGUF type"),
    "pull": Case("pull:benchmark_pull", "Speed and disk use of pull, from a paced Hub on loopback"),
    "clients": Case("serving:benchmark_clients", "The server's speed, for one client and for four"),
    "prefixes": Case(
        "serving:benchmark_prefixes", "Time to the first token after a known prefix", ("text",)
    ),
    "load": Case("serving:benchmark_load", "The server's peak memory over 500 mixed requests"),
    "protocols": Case(
        "agents:benchmark_protocols", "Responses and Messages beside chat completions"
    ),
    "turns": Case("agents:benchmark_turns", "What ten turns of an agent reuse", ("text",)),
    "harness": Case(
        "harness:benchmark_harness", "lm-evaluation-harness through the server", ("text",)
    ),
    "small-opt": Case(
        "neurons:benchmark_small_opt", "Predicting a ReLU's neurons", ("text", "small_opt")
    ),
    "audit": Case("neurons:benchmark_audit", "A predictor's audit", ("text", "small_opt")),
    "swiglu": Case("neurons:benchmark_swiglu", "Predicting SmolLM2-1.7B's neurons", ("text",)),
    "ablation": Case(
        "ablation:benchmark_ablation", "LLM in a Flash's steps; draws WORK/ablation.svg"
    ),
    "relufy-quality": Case("relufy:benchmark_quality", "What relufy costs", ("text", "relufied")),
    "relufy-speed": Case(
        "relufy:benchmark_speed", "What relufy saves on a slow disk", ("relufied",)
    ),
    "experts": Case(
        "experts:benchmark_experts", "What favouring cached experts costs and saves", ("text",)
    ),
    "gpu": Case("gpu:benchmark_gpu", "On an NVIDIA GPU: its tests and the next two; needs 40 GB"),
    "gpu-driver": Case("gpu_driver:benchmark_driver", "CUDA's memory, launches and copies"),
    "gpu-speed": Case("gpu_speed:benchmark_speed", "The synthetic 30B on a GPU, in three budgets"),
}
