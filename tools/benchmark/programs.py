"""The programs under test: their commands, and parsers for their output."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from tools.benchmark.processes import UNCAPPED, Command, Limits

THREADS = 2


@dataclass(frozen=True)
class Job:
    """Greedy decoding from a prompt, to which no template is applied."""

    max_tokens: int
    limits: Limits = UNCAPPED
    context: int = 512
    draft: bool = True
    options: Command = ()  # extra flags for FlashStream


@dataclass(frozen=True)
class FlashStream:
    python: Path = Path(sys.executable)

    def make_command(self, *arguments: object) -> Command:
        """With -P, the interpreter runs the FlashStream that it has installed, not the clone's."""
        return [self.python, "-P", "-m", "flashstream", *arguments]

    def make_job_command(
        self, name: str, model: Path | str, job: Job, *extra_arguments: object
    ) -> Command:
        """`name` is a command that plans a run."""
        options = ["--context", job.context, "--threads", THREADS, *job.options]
        options += ["--memory", f"{job.limits.mib}M"] if job.limits.mib else []
        options += [] if job.draft else ["--no-draft"]
        return self.make_command(name, model, *options, *extra_arguments)

    def make_generate_command(self, store: Path, job: Job, prompt: str) -> Command:
        options = ["--raw", f"--prompt={prompt}", "--max-tokens", job.max_tokens, "--ignore-eos"]
        options += ["--temperature", 0, "--device", "cpu", "--json"]
        return self.make_job_command("generate", store, job, *options)


FLASHSTREAM = FlashStream()


@dataclass(frozen=True)
class LlamaCpp:
    tree: Path

    def get_program(self, name: str) -> Path:
        return self.tree / "build/bin" / f"llama-{name}"

    def _make_job_command(self, name: str, gguf: Path, job: Job, prompt: str) -> Command:
        options = ["-m", gguf, "-p", prompt, "-n", job.max_tokens, "-c", job.context, "-t", THREADS]
        options += ["--temp", 0, "--ignore-eos"]
        # Repacking copies the weights into memory that cannot be paged out.
        options += ["--no-repack"] if job.limits.mib else []
        return [self.get_program(name), *options]

    def make_generate_command(self, gguf: Path, job: Job, prompt: str) -> Command:
        return [
            *self._make_job_command("completion", gguf, job, prompt),
            "-no-cnv",
            "--no-escape",
            "--perf",
        ]

    def make_speculative_command(self, gguf: Path, draft: Path, job: Job, prompt: str) -> Command:
        options = ["-md", draft, "-td", THREADS, "--spec-type", "draft-simple"]
        return [*self._make_job_command("speculative-simple", gguf, job, prompt), *options]

    @staticmethod
    def parse_speeds(log: str) -> dict[str, float]:
        prefill, decode = re.findall(r"eval time =.*?([\d.]+) tokens per second", log)
        return {"prefill_tok_s": float(prefill), "decode_tok_s": float(decode)}

    @staticmethod
    def parse_speculative_speeds(log: str) -> dict[str, float]:
        return {"decode_tok_s": float(re.findall(r"decoded .*speed: +([\d.]+)", log)[0])}
