"""How fast each kind of checkpoint converts, in 2 GiB, or a GGUF file in 1."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save, save_file

from flashstream.store.encodings import GGUF_ENCODINGS
from flashstream.utils.files import write_atomically
from tools import synthetic
from tools.benchmark.cases.families import write_checkpoint
from tools.benchmark.processes import Limits
from tools.benchmark.report import Row, Rows
from tools.benchmark.runner import Runner
from tools.synthetic import Shard

LORA_RANK = 16
GGUF_CAP = 1024  # MiB


def _measure_conversion(runner: Runner, name: str, source: Path, *options: object) -> Row:
    store = runner.make_scratch_path("converted")
    rate = runner.measure_conversion_mb_s(source, store, "--no-calibrate", *options)
    shutil.rmtree(store)
    return {"Format": name, "MB/s of source": rate}


def _rewrite_checkpoint(
    directory: Path, change: Callable[[str, torch.Tensor], Shard], **config: object
) -> Path:
    for path in directory.glob("*.safetensors"):
        tensors = {k: v for item in load_file(path).items() for k, v in change(*item).items()}
        with write_atomically(path, durable=False) as file:  # tensors may map the old file
            file.write(save(tensors))
    base_config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(base_config | config))
    return directory


def _quantize_fp8(name: str, weight: torch.Tensor) -> Shard:
    if not name.endswith("proj.weight"):
        return {name: weight}
    scales = torch.full([size // 128 for size in weight.shape], 1e-3)
    return {name: (weight * 1e3).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def _quantize_mxfp4(name: str, weight: torch.Tensor) -> Shard:
    if not name.endswith("_proj"):
        return {name: weight}
    shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
    blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": torch.full(shape, 119, dtype=torch.uint8)}


def _write_lora(checkpoint: Path, output_directory: Path) -> Path:
    factors = {}
    for name, weight in load_file(checkpoint / "model.safetensors").items():
        if "_proj" in name:
            (outputs, inputs), stem = weight.shape, name.removesuffix(".weight")
            factors[f"{stem}.lora_A.weight"] = torch.randn(LORA_RANK, inputs) / 100
            factors[f"{stem}.lora_B.weight"] = torch.randn(outputs, LORA_RANK) / 100
    output_directory.mkdir()
    save_file(factors, output_directory / "adapter_model.safetensors")
    (output_directory / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    return output_directory


def _write_pickled(checkpoint: Path, output_directory: Path) -> Path:
    shutil.copytree(checkpoint, output_directory, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(checkpoint / "model.safetensors"), output_directory / "pytorch_model.bin")
    return output_directory


def benchmark_formats(runner: Runner) -> Rows:
    directory = write_checkpoint(runner, "Qwen3 30B-A3B")
    yield _measure_conversion(
        runner, "fp16", _rewrite_checkpoint(directory, lambda name, weight: {name: weight.half()})
    )
    directory = write_checkpoint(runner, "Llama 3 8B")
    yield _measure_conversion(
        runner, "fp32", _rewrite_checkpoint(directory, lambda name, weight: {name: weight.float()})
    )
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    yield _measure_conversion(
        runner, "FP8", _rewrite_checkpoint(directory, _quantize_fp8, quantization_config=scheme)
    )
    directory, scheme = write_checkpoint(runner, "gpt-oss 20B"), {"quant_method": "mxfp4"}
    yield _measure_conversion(
        runner, "MXFP4", _rewrite_checkpoint(directory, _quantize_mxfp4, quantization_config=scheme)
    )

    dense = runner.models.get_checkpoint("dense")
    adapter = _write_lora(dense, runner.make_scratch_path("synthetic"))
    yield _measure_conversion(runner, "bf16 with a LoRA", dense, "--lora", adapter)
    directory = _write_pickled(dense, runner.make_scratch_path("synthetic"))
    yield _measure_conversion(runner, "pytorch_model.bin", directory)
    shutil.rmtree(directory)


def _measure_copy_mb_s(runner: Runner, source: Path) -> float:
    """Time a plain copy, including its fsync."""
    copy = runner.scratch_directory / "copy"
    command = ["dd", f"if={source}", f"of={copy}", "bs=8M", "conv=fsync"]
    seconds = runner.time_command(command, source, Limits(GGUF_CAP))
    copy.unlink()
    return source.stat().st_size / 1e6 / seconds


def _measure_gguf_conversion(runner: Runner, name: str, source: Path) -> Row:
    store = runner.make_scratch_path("converted")
    rate = runner.measure_conversion_mb_s(source, store, "--no-calibrate", mib=GGUF_CAP)
    nbytes = sum(path.stat().st_size for path in store.rglob("*") if path.is_file())
    shutil.rmtree(store)
    return {
        "GGUF": name,
        "Store over file": nbytes / source.stat().st_size,
        "MB/s of source": rate,
        "A plain copy's": _measure_copy_mb_s(runner, source),
    }


def benchmark_gguf_speed(runner: Runner) -> Rows:
    for path in runner.settings.ggufs:
        yield _measure_gguf_conversion(runner, path.stem, path)
    for gguf_type in () if runner.settings.ggufs else GGUF_ENCODINGS:
        path = synthetic.write_dense_gguf(gguf_type, runner.scratch_directory / "synthetic.gguf")
        yield _measure_gguf_conversion(runner, f"dense, all {gguf_type}", path)
        path.unlink()
