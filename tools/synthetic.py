"""Synthetic checkpoints with real layer shapes. They are for speed only, and write nonsense.

What fires follows a hidden state that drifts from one position to the next.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from flashstream.checkpoint.gguf.tensor_types import TYPES_BY_NAME

Shard = dict[str, torch.Tensor]

# LLM in a Flash (arXiv 2312.11514) reports these fractions of OPT-6.7B's neurons for each token.
SELECTED_FRACTION, NEW_FRACTION, WINDOW = 0.10, 0.024, 4
LATENT_SIZE = 96
RESIDUAL_SCALE = 0.03  # how much each block changes the hidden state


def make_random_weights(
    rows: int, columns: int, scale: float, dtype: torch.dtype = torch.float16
) -> torch.Tensor:
    """Return weights whose outputs have the RMS `scale`. Tiled, as sampling all would
    take minutes.
    """
    tile = (torch.randn(rows, min(columns, 512)) * scale * columns**-0.5).to(dtype)
    shifts = range(-(-columns // 512))
    return torch.cat([tile.roll(shift, 0) for shift in shifts], 1)[:, :columns].contiguous()


def make_correlated_states(positions: int, correlation: float) -> torch.Tensor:
    states = torch.randn(positions, LATENT_SIZE)
    for position in range(1, positions):
        states[position] = (
            correlation * states[position - 1] + (1 - correlation**2) ** 0.5 * states[position]
        )
    return states


def bisect(measure: Callable[[float], float], target: float, low: float, high: float) -> float:
    """Return where the decreasing function `measure` is just above `target`."""
    for _ in range(14):
        middle = (low + high) / 2
        low, high = (middle, high) if measure(middle) > target else (low, middle)
    return low


def make_unit_vectors(count: int) -> torch.Tensor:
    return torch.nn.functional.normalize(torch.randn(count, LATENT_SIZE), dim=1)


def make_opt(layers: int) -> tuple[dict, Iterator[Shard]]:
    hidden, neurons, vocabulary, positions = 4096, 16384, 50272, 2048
    spread = 0.6 * torch.randn(neurons)  # some neurons are hot, and most are cold
    level = bisect(lambda t: torch.special.ndtr(-t - spread).mean(), SELECTED_FRACTION, 0, 5)

    def measure_new_fraction(correlation: float) -> float:
        torch.manual_seed(1)
        fires = (
            make_correlated_states(positions, correlation) @ make_unit_vectors(2048).T
            > level + spread[:2048]
        )
        recent = fires.unfold(0, WINDOW, 1).any(-1)[:-1]
        return (fires[WINDOW:] & ~recent).float().mean()

    correlation = bisect(measure_new_fraction, NEW_FRACTION * 1.02, 0, 1)

    def iterate_shards() -> Iterator[Shard]:
        def make_norm(name: str) -> Shard:
            return {f"{name}.weight": torch.ones(hidden), f"{name}.bias": torch.zeros(hidden)}

        tokens, positions_table = (
            make_random_weights(vocabulary, hidden, hidden**0.5),
            torch.zeros(positions + 2, hidden),
        )
        tokens[:, :LATENT_SIZE], positions_table[:, :LATENT_SIZE] = (
            0,
            make_correlated_states(positions + 2, correlation),
        )
        embeddings = {"embed_tokens.weight": tokens, "embed_positions.weight": positions_table}
        yield {
            f"decoder.{k}": v.half()
            for k, v in (embeddings | make_norm("final_layer_norm")).items()
        }
        for layer in range(layers):
            shard = make_norm("self_attn_layer_norm") | make_norm("final_layer_norm")
            for name, size in {"q": 1, "k": 1, "v": 1, "out": RESIDUAL_SCALE}.items():
                shard[f"self_attn.{name}_proj.weight"] = make_random_weights(hidden, hidden, size)
                shard[f"self_attn.{name}_proj.bias"] = torch.zeros(hidden)
            up = make_random_weights(neurons, hidden, 0.01)
            up[:, :LATENT_SIZE] = make_unit_vectors(neurons)
            shard |= {"fc1.weight": up, "fc1.bias": -(level + spread[torch.randperm(neurons)])}
            shard |= {
                "fc2.weight": make_random_weights(hidden, neurons, 4 * RESIDUAL_SCALE),
                "fc2.bias": torch.zeros(hidden),
            }
            yield {f"decoder.layers.{layer}.{k}": v.half() for k, v in shard.items()}

    config = {
        "model_type": "opt",
        "hidden_size": hidden,
        "ffn_dim": neurons,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "vocab_size": vocabulary,
        "max_position_embeddings": positions,
    }
    return config, iterate_shards()


def _make_buffer(module: torch.nn.Module, name: str, meta: torch.Tensor) -> torch.Tensor:
    """Return a tensor that is saved with a model but not trained."""
    if name == "tid2eid":  # each token's experts
        return torch.rand(len(meta), module.num_experts).argsort()[:, : meta.shape[1]].contiguous()
    if name.startswith("ngram_heads_"):
        return torch.tensor(getattr(module, name.replace("ngram_heads_", "head_")))
    if name == "layer_multipliers":
        return torch.randint(1 << 40, meta.shape) * 2 + 1
    return torch.full(meta.shape, float(name == "layer_scalar"))


def make_from_config(settings: dict) -> tuple[dict, Iterator[Shard]]:
    """Make any family that transformers has, with weights that keep the hidden state bounded."""
    config = AutoConfig.for_model(**settings)
    model_class = AutoModelForImageTextToText if "text_config" in settings else AutoModelForCausalLM
    with torch.device("meta"):
        model = model_class.from_config(config)

    def iterate_shards() -> Iterator[Shard]:
        saved = model.state_dict()
        for name, meta in model.named_parameters():
            if "vision" not in name:
                size = meta.shape[-1] ** 0.5 if "embed" in name else 0.3
                values = make_random_weights(
                    meta.numel() // meta.shape[-1], meta.shape[-1], size, torch.bfloat16
                )
                yield {name: (values + ("norm" in name)).view(meta.shape)}
        for name, meta in model.named_buffers():
            if name in saved:
                owner, _, buffer_name = name.rpartition(".")
                yield {name: _make_buffer(model.get_submodule(owner), buffer_name, meta)}

    return json.loads(config.to_json_string(use_diff=False)), iterate_shards()


def write_checkpoint(output_path: Path, config: dict, shards: Iterator[Shard]) -> Path:
    output_path.mkdir(parents=True)
    weight_map = {}
    for index, shard in enumerate(shards):
        save_file(shard, output_path / (name := f"model-{index:05}.safetensors"), {"format": "pt"})
        weight_map |= dict.fromkeys(shard, name)
    (output_path / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([Path(__file__).read_text()], 1000, show_progress=False)
    tokenizer.save(str(output_path / "tokenizer.json"))
    (output_path / "config.json").write_text(json.dumps(config))
    return output_path


def write_dense_gguf(type_name: str, output_path: Path) -> Path:
    """SmolLM2-1.7B's shapes, all in one quant. Any bytes are valid codes, and these are small
    enough that every scale is finite."""
    hidden, neurons, layers = 2048, 8192, 24
    writer, quant = gguf.GGUFWriter(output_path, "llama"), TYPES_BY_NAME[type_name]
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(neurons)
    writer.add_head_count(32)
    writer.add_layer_norm_rms_eps(1e-5)
    block = {f"attn_{name}": (hidden, hidden) for name in ("q", "k", "v", "output")}
    block |= {"ffn_gate": (neurons, hidden), "ffn_up": (neurons, hidden)}
    block |= {"ffn_down": (hidden, neurons), "attn_norm": (hidden,), "ffn_norm": (hidden,)}
    shapes = {f"blk.{n}.{name}": shape for n in range(layers) for name, shape in block.items()}
    shapes |= {"token_embd": (49152, hidden), "output_norm": (hidden,)}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            # As int8, since the writer looks up the block size of uint8 data, and lacks some types.
            row_bytes = shape[1] // quant.block_weights * quant.block_bytes
            blocks = random.integers(48, size=(shape[0], row_bytes), dtype=np.int8)
            writer.add_tensor(f"{name}.weight", blocks, shape, quant.type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return output_path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int, default=32)
    args = parser.parse_args()
    torch.manual_seed(0)
    write_checkpoint(args.out, *make_opt(args.layers))


if __name__ == "__main__":
    main()
