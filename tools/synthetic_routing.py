"""A synthetic mixture of experts whose routing reuses experts as a real one's does.

Decoding walks a cycle of tokens. A token's embedding holds its own random code, a topic that drifts
along the cycle, and a constant. Each layer's experts write to a few dimensions of their own, and
all else adds only noise. A router's score then has four parts:

- the constant gives each expert a popularity;
- the topic makes neighbouring tokens choose alike;
- the code gives each token its own preferences;
- what the last four layers wrote cannot be known by running the router early.
"""

from dataclasses import dataclass

import numpy as np

HIDDEN_SIZE, HEAD_COUNT, KV_HEAD_COUNT, HEAD_DIM, VOCAB_SIZE = 2048, 32, 4, 128, 151_936
CYCLE, FIRST_TOKEN = 2048, 1000

CODE, TOPIC, CONSTANT = slice(0, 1024), slice(1024, 1248), slice(1248, 1280)  # of the hidden state
LAYER_DIMENSIONS, LAYERS_SEEN = 16, 4
EMBEDDED_SIZE, WRITTEN_SIZE, NOISE_SIZE = 100.0, 10.0, 0.1  # root mean squares
TOPIC_CORRELATION = 0.9  # from one token to the next
# The standard deviations of a score's parts, which were set by traces of Qwen3-30B-A3B.
POPULARITY, BY_TOPIC, BY_CODE, BY_LAYERS = 1.0, 0.5, 0.68, 0.55
SWIGLU_VARIANCE, SQUARED_WEIGHTS = 0.356, 0.16  # for unit inputs; the sum of a token's


@dataclass(frozen=True)
class Shape:
    layer_count: int
    expert_count: int
    top_k: int
    neuron_count: int  # of an expert


SHAPES = {
    "30b": Shape(layer_count=48, expert_count=128, top_k=8, neuron_count=768),  # Qwen3-30B-A3B's
    "wide": Shape(
        layer_count=40, expert_count=512, top_k=10, neuron_count=256
    ),  # about as many bytes
}


def get_layer_dimensions(start: int, end: int) -> slice:
    """Return the hidden dimensions that the layers in [start, end) write."""
    return slice(CONSTANT.stop + start * LAYER_DIMENSIONS, CONSTANT.stop + end * LAYER_DIMENSIONS)


def compute_down_scale(output_rms: float) -> float:
    """Return the RMS of a down row's output for unit inputs, so that a layer adds `output_rms`."""
    return output_rms / (SWIGLU_VARIANCE * SQUARED_WEIGHTS) ** 0.5


class Routing:
    """The float weights that determine routing. All other weights can be noise."""

    def __init__(self, shape: Shape, random: np.random.Generator) -> None:
        self._shape, self._random = shape, random
        self._states = np.zeros((CYCLE, HIDDEN_SIZE), np.float32)
        self._states[:, : TOPIC.stop] = random.standard_normal((CYCLE, TOPIC.stop))
        self._states[:, CONSTANT] = 1
        topics, innovation_scale = self._states[:, TOPIC], (1 - TOPIC_CORRELATION**2) ** 0.5
        for token in range(1, CYCLE):
            topics[token] = TOPIC_CORRELATION * topics[token - 1] + innovation_scale * topics[token]

    def make_embeddings(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the cycle's rows, and the row index of each token of the vocabulary."""
        return self._states * EMBEDDED_SIZE, (np.arange(VOCAB_SIZE) - FIRST_TOKEN) % CYCLE

    def make_head(self) -> np.ndarray:
        """Return the rows from `FIRST_TOKEN` on. Each matches the code of the previous token."""
        rows = np.zeros_like(self._states)
        rows[:, CODE] = np.roll(self._states[:, CODE], 1, axis=0) / CODE.stop**0.5
        return rows

    def make_router(self, layer: int) -> np.ndarray:
        rows, sample_normal = (
            np.zeros((self._shape.expert_count, HIDDEN_SIZE), np.float32),
            self._random.standard_normal,
        )
        for part, deviation in (
            (rows[:, CODE], BY_CODE / EMBEDDED_SIZE),
            (rows[:, TOPIC], BY_TOPIC / EMBEDDED_SIZE),
            (
                rows[:, get_layer_dimensions(max(layer - LAYERS_SEEN, 0), layer)],
                BY_LAYERS / WRITTEN_SIZE,
            ),
        ):
            part[:] = sample_normal(part.shape) * deviation / max(part.shape[1], 1) ** 0.5
        constant = rows[:, CONSTANT]
        constant[:] = sample_normal((len(rows), 1)) * POPULARITY / EMBEDDED_SIZE / constant.shape[1]
        return (
            rows * EMBEDDED_SIZE * (CONSTANT.stop / HIDDEN_SIZE) ** 0.5
        )  # which the norm divides by
