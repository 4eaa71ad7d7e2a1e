"""Mean KL divergence, as llama-perplexity takes it: over the second halves of three windows."""

import re
import shutil
import struct
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import flashstream
from flashstream.checkpoint.formats.tensor_index import normalize_name
from flashstream.checkpoint.resolve import open_checkpoint
from tools.benchmark.processes import BenchmarkError, Command, run_command
from tools.benchmark.report import Row, Rows
from tools.benchmark.runner import Runner

WINDOW_COUNT, WINDOW_TOKENS = 3, 512
SCORED = slice(WINDOW_TOKENS // 2, WINDOW_TOKENS - 1)
TEXT_CHARACTERS = 20_000


def _compute_store_logprobs(model: flashstream.Model, windows: np.ndarray) -> torch.Tensor:
    """Return [scored token, vocabulary]."""
    logits = np.vstack([model.logits(window.tolist())[SCORED] for window in windows])
    return torch.tensor(logits).double().log_softmax(-1)


@torch.no_grad()
def _compute_reference_logprobs(model: torch.nn.Module, windows: np.ndarray) -> torch.Tensor:
    logits = model(torch.tensor(windows).long()).logits
    return logits[:, SCORED].flatten(0, 1).double().log_softmax(-1)


def _compute_kl(p: torch.Tensor, q: torch.Tensor, min_logprob: float = -torch.inf) -> float:
    return float((p.exp() * (p - q) * (p > min_logprob)).sum(-1).mean())


def _make_perplexity_command(runner: Runner, gguf: Path, scores: Path) -> Command:
    assert runner.llama_cpp
    options = [
        "-m",
        gguf,
        "-f",
        runner.settings.text,
        "-c",
        WINDOW_TOKENS,
        "--chunks",
        WINDOW_COUNT,
    ]
    return [runner.llama_cpp.get_program("perplexity"), *options, "--kl-divergence-base", scores]


def _save_logprobs(runner: Runner, gguf: Path) -> Path:
    run_command(_make_perplexity_command(runner, gguf, path := gguf.with_suffix(".scores")))
    return path


def _read_logprobs(path: Path) -> tuple[np.ndarray, torch.Tensor]:
    """Read llama-perplexity's token windows and its 16-bit log-probabilities."""
    data = path.read_bytes()
    length, vocabulary, windows = struct.unpack_from("<3i", data, 8)
    tokens = np.frombuffer(data, np.int32, windows * length, 20).reshape(windows, length)
    rows = np.frombuffer(data, np.uint16, offset=20 + tokens.nbytes)
    rows = rows.reshape(windows * (length // 2 - 1), -1)
    scale, minimum = rows[:, :4].copy().view(np.float32).T[:, :, None]
    return tokens, torch.tensor(minimum + scale * rows[:, 4 : 4 + vocabulary])


def _make_row(model: str, name: str, nbytes: int, kl: float) -> Row:
    return {"Model": model, "Format": name, "MB": nbytes / 1e6, "Mean KL": kl}


def _score_stores(runner: Runner, model: str) -> Rows:
    checkpoint, text = runner.models.get_checkpoint(model), runner.read_prose(TEXT_CHARACTERS)
    tokens = AutoTokenizer.from_pretrained(checkpoint).encode(text)
    windows = np.reshape(tokens[: WINDOW_COUNT * WINDOW_TOKENS], (WINDOW_COUNT, WINDOW_TOKENS))
    reference = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    expected = _compute_reference_logprobs(reference, windows)
    del reference
    for quant in runner.settings.quants:
        with flashstream.load(runner.models.get_store(model, quant), device="cpu") as loaded:
            kl = _compute_kl(expected, _compute_store_logprobs(loaded, windows))
        yield _make_row(model, quant, loaded.weight_bytes, kl)


def _score_llama_cpp(runner: Runner, model: str) -> Rows:
    expected = _save_logprobs(runner, runner.get_gguf(model, "bf16"))
    for gguf_type in ("Q8_0", "Q4_K_M", "Q4_0"):
        gguf = runner.get_gguf(model, gguf_type)
        result = run_command([*_make_perplexity_command(runner, gguf, expected), "--kl-divergence"])
        (kl,) = re.findall(r"Mean +KLD: +([\d.]+)", result.stdout + result.stderr)
        yield _make_row(model, f"llama.cpp {gguf_type}", gguf.stat().st_size, float(kl))


def benchmark_quantizations(runner: Runner) -> Rows:
    """FlashStream is compared with transformers in float32, and llama.cpp with its bf16 file."""
    for model in runner.caps:
        yield from _score_stores(runner, model)
        if runner.llama_cpp:
            yield from _score_llama_cpp(runner, model)


@torch.no_grad()
def _load_gguf_weights(gguf: Path, checkpoint: Path) -> torch.nn.Module:
    """Return the checkpoint's model in float32, with the weights of `gguf`."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    stored = open_checkpoint(str(gguf)).tensors.by_name
    for key, weight in model.named_parameters():
        name = normalize_name(key)
        fused = name.endswith("gate_up_proj")
        names = [name.replace("gate_up", half) for half in ("gate", "up")] if fused else [name]
        tensors = (stored.get(key_name) or stored[f"{key_name}.weight"] for key_name in names)
        parts = [torch.tensor(tensor.as_view().read()).view(tensor.shape) for tensor in tensors]
        weight.copy_(torch.cat(parts, 1) if fused else parts[0])
    return model


def benchmark_imported_ggufs(runner: Runner) -> Rows:
    def compute_kl(p: torch.Tensor, q: torch.Tensor) -> float:
        return _compute_kl(p, q, min_logprob=-16)  # where llama.cpp's saved scores cut off

    for name in runner.caps:
        checkpoint = runner.models.get_checkpoint(name)
        windows, original = _read_logprobs(_save_logprobs(runner, runner.get_gguf(name, "bf16")))
        for gguf_type in runner.settings.gguf_types:
            gguf, store = runner.get_gguf(name, gguf_type), runner.make_scratch_path("converted")
            _, peer_logprobs = _read_logprobs(_save_logprobs(runner, gguf))
            rate = runner.measure_conversion_mb_s(gguf, store, "--no-calibrate")
            with flashstream.load(store, device="cpu") as model:
                tokens = model.text.encode(runner.read_prose(TEXT_CHARACTERS), TEXT_CHARACTERS)
                if tokens[: windows.size] != windows.ravel().tolist():
                    raise BenchmarkError(f"llama.cpp and the store of {gguf.name} differ in tokens")
                store_logprobs = _compute_store_logprobs(model, windows)
            shutil.rmtree(store)
            exact = _compute_reference_logprobs(_load_gguf_weights(gguf, checkpoint), windows)
            yield {
                "File": f"{name} {gguf_type}",
                "Store over file": model.weight_bytes / gguf.stat().st_size,
                "MB/s of source": rate,
                "Store's KL to the file's values": compute_kl(exact, store_logprobs),
                "llama.cpp's KL to the file's values": compute_kl(exact, peer_logprobs),
                "Store's KL to bf16": compute_kl(original, store_logprobs),
                "llama.cpp's KL to bf16": compute_kl(original, peer_logprobs),
                "KL between the two": compute_kl(peer_logprobs, store_logprobs),
            }
