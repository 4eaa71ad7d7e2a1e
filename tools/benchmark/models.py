"""The models, as checkpoints, stores and GGUF files. Each is made once, and kept in WORK."""

import sys
from dataclasses import dataclass
from pathlib import Path

from flashstream.store.manifest import DRAFT, read_manifest
from tools.benchmark.processes import run_command
from tools.benchmark.programs import FLASHSTREAM, FlashStream, LlamaCpp

MODELS = {
    "small": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "dense": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "moe": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
DRAFTS = {"dense": "small"}
MEMORY_CAPS_MIB = {"moe": 700, "dense": 900}  # MiB: about half of each at 8 bits
QUARTER_MIB = 5120  # for the synthetic mixtures


@dataclass(frozen=True)
class ModelFiles:
    work_directory: Path
    converter: FlashStream = FLASHSTREAM

    def get_checkpoint(self, model: str) -> Path:
        from flashstream.checkpoint.resolve import locate_checkpoint

        return locate_checkpoint(MODELS[model])

    def get_store(self, model: str, quant: str = "q8") -> Path:
        """Convert on first use. A q8 store includes the model's draft, if it has one."""
        path = self.work_directory / f"{model}-{quant}"
        convert = self.converter.make_command("convert", MODELS[model], path, "--quant", quant)
        if not (path / "zarr.json").exists():
            run_command(convert)
        if quant == "q8" and model in DRAFTS and DRAFT not in read_manifest(path):
            run_command([*convert, "--draft", MODELS[DRAFTS[model]]])
        return path

    def get_gguf(self, llama_cpp: LlamaCpp, model: str, gguf_type: str = "Q8_0") -> Path:
        path = self.work_directory / f"{model}-{gguf_type}.gguf"
        if path.exists():
            return path
        if gguf_type == "bf16":
            script, source = llama_cpp.tree / "convert_hf_to_gguf.py", self.get_checkpoint(model)
            run_command([sys.executable, script, source, "--outtype", gguf_type, "--outfile", path])
        else:
            run_command(
                [
                    llama_cpp.get_program("quantize"),
                    self.get_gguf(llama_cpp, model, "bf16"),
                    path,
                    gguf_type,
                ]
            )
        return path

    def get_synthetic_gguf(self, shape: str) -> Path:
        if not (path := self.work_directory / f"synthetic-{shape}.gguf").exists():
            partial_path = path.with_suffix(".part")
            run_command([sys.executable, "-m", "tools.synthetic_gguf", shape, partial_path])
            partial_path.rename(path)
        return path

    def get_synthetic_store(self, shape: str) -> Path:
        if not ((path := self.work_directory / f"synthetic-{shape}") / "zarr.json").exists():
            run_command(
                self.converter.make_command("convert", self.get_synthetic_gguf(shape), path)
            )
        return path

    def apply_chat_template(self, model: str, messages: list[str]) -> list[str]:
        """Render the prompts once, so that every program sees the same tokens."""
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self.get_checkpoint(model))
        chats = [[{"role": "user", "content": message}] for message in messages]
        return tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)

    def make_filler_text(self, model: str, token_count: int) -> str:
        """Return `token_count` tokens of prose followed by code."""
        from tokenizers import Tokenizer

        from flashstream.calibration.corpus import load_default_passages

        tokenizer = Tokenizer.from_file(str(self.get_checkpoint(model) / "tokenizer.json"))
        passages = load_default_passages()
        text = "\n".join(passages["prose"] + passages["code"])
        return tokenizer.decode(tokenizer.encode(text).ids[:token_count])
