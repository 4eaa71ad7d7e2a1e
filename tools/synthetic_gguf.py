"""Write a synthetic mixture of experts as a GGUF file, which any program that reads GGUF can run.

It is for speed only, and writes nonsense. `synthetic_routing.py` explains how it routes.
"""

import argparse
import itertools
import math
import string
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from flashstream.store import bitfields
from flashstream.store.encodings import get_block_format
from flashstream.store.random_blocks import make_random_blocks
from tools import synthetic_routing as routing
from tools.synthetic_routing import (
    HEAD_COUNT,
    HEAD_DIM,
    HIDDEN_SIZE,
    KV_HEAD_COUNT,
    SHAPES,
    VOCAB_SIZE,
    Shape,
)

# The experts' types: of gate and up, of down, and of down in the layers that get more bits.
MIXES = {
    "q4": ("Q4_K", "Q4_K", "Q6_K"),
    "iq3": ("IQ3_S", "IQ4_NL", "IQ4_NL"),
    "iq2": ("IQ2_XXS", "Q2_K", "Q2_K"),
}
POOL_ROWS = 4096  # that each matrix draws its rows from, as making them all would take too long
MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


class _Tensor(NamedTuple):
    name: str
    type_name: str
    shape: tuple[int, ...]
    make: Callable[[], np.ndarray]  # called only when it is written


def _quantize_rows(values: np.ndarray, type_name: str) -> np.ndarray:
    """Encode rows as blocks of a K type with one scale, so that their RMS is a whole level."""
    blocks = get_block_format(type_name)
    half = 1 << blocks.column_bits - 1
    step = np.float16(values[values != 0].std() / max(round(half * 3 / 8), 1))
    codes = np.clip(np.rint(values / step) + half, 0, 2 * half - 1).astype(np.uint8)
    data = np.zeros((blocks.nbytes, values.size // blocks.weight_count), np.uint8)
    bitfields.write_field(data, blocks.codes, codes.reshape(-1, blocks.weight_count).T)
    for factor, steps in zip(blocks.scaling.factors, (1, half), strict=False):
        for bits, value in ((factor.floats, step.view(np.uint16)), (factor.steps, steps)):
            bitfields.write_field(data, bits, np.full((len(bits), data.shape[1]), value, np.uint16))
    return np.ascontiguousarray(data.T).reshape(len(values), -1)


class _Weights:
    def __init__(self, shape: Shape, mix: str, seed: int) -> None:
        self._shape, self._mix, self._random = shape, mix, np.random.default_rng(seed)
        self._routing, self._get_pool = routing.Routing(shape, self._random), cache(self._make_pool)

    def _make_pool(self, type_name: str, inputs: int, scale: float) -> np.ndarray:
        scale /= inputs**0.5
        if type_name.endswith("_K"):  # random biases would make a row's weights move together
            return _quantize_rows(
                self._random.standard_normal((POOL_ROWS, inputs)) * scale, type_name
            )
        return make_random_blocks(
            get_block_format(type_name), POOL_ROWS, inputs, self._random, scale
        )

    def _sample_rows(self, type_name: str, shape: tuple[int, ...], scale: float = 1) -> np.ndarray:
        """Return rows whose outputs have the RMS `scale` for unit inputs."""
        return self._get_pool(type_name, shape[-1], scale)[
            self._random.integers(POOL_ROWS, size=shape[:-1])
        ]

    def _make_embeddings(self) -> np.ndarray:
        rows, row_indices = self._routing.make_embeddings()
        return _quantize_rows(rows, "Q4_K")[row_indices]

    def _make_head(self) -> np.ndarray:
        head = self._sample_rows("Q6_K", (VOCAB_SIZE, HIDDEN_SIZE))
        head[routing.FIRST_TOKEN :][: routing.CYCLE] = _quantize_rows(
            self._routing.make_head(), "Q6_K"
        )
        return head

    def _make_down(self, type_name: str, shape: tuple[int, ...], layer: int) -> np.ndarray:
        down = self._sample_rows(type_name, shape, routing.compute_down_scale(routing.NOISE_SIZE))
        layer_rows, scale = (
            down[:, routing.get_layer_dimensions(layer, layer + 1)],
            routing.WRITTEN_SIZE,
        )
        layer_rows[:] = self._sample_rows(
            type_name, (*layer_rows.shape[:2], shape[-1]), routing.compute_down_scale(scale)
        )
        return down

    def _iterate_layer_tensors(self, layer: int) -> Iterator[_Tensor]:
        layers, experts, neurons = (
            self._shape.layer_count,
            self._shape.expert_count,
            self._shape.neuron_count,
        )
        edge = layers // 8  # llama.cpp's Q4_K_M gives more bits to these, and to each third between
        more_bits = not edge <= layer < 7 * edge or (layer - edge) % 3 == 2
        up, down = MIXES[self._mix][0], MIXES[self._mix][1 + more_bits]
        norms = {"attn": HIDDEN_SIZE, "ffn": HIDDEN_SIZE, "attn_q": HEAD_DIM, "attn_k": HEAD_DIM}
        for name, length in norms.items():
            yield _Tensor(f"{name}_norm", "F32", (length,), partial(np.ones, length, np.float32))
        for name, type_name, shape, scale in (
            ("attn_q", "Q4_K", (HEAD_COUNT * HEAD_DIM, HIDDEN_SIZE), 1),
            ("attn_k", "Q4_K", (KV_HEAD_COUNT * HEAD_DIM, HIDDEN_SIZE), 1),
            ("attn_v", "Q6_K" if more_bits else "Q4_K", (KV_HEAD_COUNT * HEAD_DIM, HIDDEN_SIZE), 1),
            ("attn_output", "Q4_K", (HIDDEN_SIZE, HEAD_COUNT * HEAD_DIM), routing.NOISE_SIZE),
            ("ffn_gate_exps", up, (experts, neurons, HIDDEN_SIZE), 1),
            ("ffn_up_exps", up, (experts, neurons, HIDDEN_SIZE), 1),
        ):
            yield _Tensor(
                name, type_name, shape, partial(self._sample_rows, type_name, shape, scale)
            )
        shape = experts, HIDDEN_SIZE, neurons
        yield _Tensor("ffn_down_exps", down, shape, partial(self._make_down, down, shape, layer))
        yield _Tensor("ffn_gate_inp", "F32", shape[:2], partial(self._routing.make_router, layer))

    def __iter__(self) -> Iterator[_Tensor]:
        yield _Tensor("token_embd", "Q4_K", (VOCAB_SIZE, HIDDEN_SIZE), self._make_embeddings)
        yield _Tensor("output", "Q6_K", (VOCAB_SIZE, HIDDEN_SIZE), self._make_head)
        yield _Tensor(
            "output_norm", "F32", (HIDDEN_SIZE,), partial(np.ones, HIDDEN_SIZE, np.float32)
        )
        for layer in range(self._shape.layer_count):
            for tensor in self._iterate_layer_tensors(layer):
                yield tensor._replace(name=f"blk.{layer}.{tensor.name}")


def _add_vocabulary(writer: gguf.GGUFWriter) -> None:
    """As many tokens as Qwen's, as the tokenizer counts against the memory budget."""
    letters, space = string.ascii_lowercase, "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"
    runs = (
        itertools.product(space + letters, *[letters] * length) for length in itertools.count(1)
    )
    tokens = sorted(ByteLevel.alphabet())
    count = VOCAB_SIZE - len(tokens) - len(MARKERS)
    words = ["".join(run) for run in itertools.islice(itertools.chain.from_iterable(runs), count)]
    tokens += words
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens + MARKERS)
    token_types = gguf.TokenType
    writer.add_token_types(
        [token_types.NORMAL] * len(tokens) + [token_types.CONTROL] * len(MARKERS)
    )
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_bos_token_id(len(tokens))
    writer.add_eos_token_id(len(tokens))
    writer.add_add_bos_token(False)


def _add_hyperparameters(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_name("Synthetic MoE")
    writer.add_context_length(40_960)
    writer.add_block_count(shape.layer_count)
    writer.add_embedding_length(HIDDEN_SIZE)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_head_count(HEAD_COUNT)
    writer.add_head_count_kv(KV_HEAD_COUNT)
    writer.add_key_length(HEAD_DIM)
    writer.add_value_length(HEAD_DIM)
    writer.add_rope_freq_base(1e6)
    writer.add_expert_count(shape.expert_count)
    writer.add_expert_used_count(shape.top_k)
    writer.add_expert_feed_forward_length(shape.neuron_count)
    writer.add_feed_forward_length(shape.top_k * shape.neuron_count)


def write_moe(output_path: Path, shape: Shape, mix: str = "q4", seed: int = 0) -> Path:
    writer, tensors = gguf.GGUFWriter(output_path, "qwen3moe"), [*_Weights(shape, mix, seed)]
    _add_hyperparameters(writer, shape)
    _add_vocabulary(writer)
    for name, type_name, dimensions, _ in tensors:
        quant = gguf.GGMLQuantizationType[type_name]
        nbytes = math.prod(gguf.quant_shape_to_byte_shape(dimensions, quant))
        writer.add_tensor_info(f"{name}.weight", dimensions, np.dtype("f4"), nbytes, quant)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors:
        writer.write_tensor_data(tensor.make())
    writer.close()
    return output_path


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.synthetic_gguf", description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--mix", choices=MIXES, default="q4", help="the experts' types")
    parser.add_argument("--layers", type=int, help="fewer than the shape's own")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    shape = SHAPES[args.shape]
    shape = replace(shape, layer_count=min(args.layers or shape.layer_count, shape.layer_count))
    write_moe(args.out, shape, args.mix, args.seed)


if __name__ == "__main__":
    main()
