"""Accelerate's disk offload as a peer. This imports no FlashStream, which would use up its cap."""

import time

from tools.benchmark.programs import THREADS


def measure_accelerate_tok_s(checkpoint: str, prompt: str, mib: int, offload: str) -> float:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(THREADS)
    model = AutoModelForCausalLM.from_pretrained(
        checkpoint,
        dtype="bfloat16",
        device_map="auto",
        # The other half is for torch itself, and for the layer that is passing through.
        max_memory={"cpu": f"{mib // 2}MiB"},
        offload_folder=offload,
    )
    times = []

    def record_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    inputs = AutoTokenizer.from_pretrained(checkpoint)(prompt, return_tensors="pt")
    model.generate(**inputs, min_new_tokens=4, max_new_tokens=4, logits_processor=[record_time])
    return (len(times) - 1) / (times[-1] - times[0])
