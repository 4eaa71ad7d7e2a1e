"""Keep weights, keys and values within the range of float16, based on a sample of rows.

Scales and the KV cache are float16. Trained models are well inside its range, but one matrix may be
scaled down a million times, and the next scaled up as much, without changing the model's output.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, groupby

import numpy as np

from flashstream.architecture import Attention
from flashstream.checkpoint.families.base import ExpertSources, LayerSources, MixerSources
from flashstream.checkpoint.formats.tensors import LazyTensor, TensorView

MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 16, 64  # between these bounds, a sample has a row per expert
# Bounds on a matrix's largest weight. Below MIN_PEAK, its scales have only a few bits. Above
# MAX_PEAK, it may compensate for tiny rows of another matrix, which would otherwise be dead.
MIN_PEAK, MAX_PEAK = 2.0**-12, 2.0**8
MIN_KV_MAGNITUDE, MAX_KV_MAGNITUDE = 2.0**-12, 2.0**12  # for a typical key or value
MIN_LIVE_CONTRIBUTION = 2.0**-6  # of a head, relative to the layer's largest; below it is dead


def _sample_rows(views: Sequence[TensorView], row_count: int = 0) -> np.ndarray:
    """Return untransposed rows, evenly spaced over `views`, as one flat array."""
    rows, count = [], row_count or min(max(len(views), MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)
    for index in range(count):
        view_index, fraction = divmod((index + 0.5) / count * len(views), 1)
        view = replace(views[int(view_index)], is_transposed=False)
        rows.append(view.slice_rows(int(fraction * view.row_count), 1).read().ravel())
    return np.concatenate(rows)


def _estimate_peak(views: Sequence[TensorView]) -> float:
    return float(np.abs(_sample_rows(views)).max())


def _estimate_rms(views: Sequence[TensorView], row_count: int = 0) -> float:
    return math.sqrt(np.square(_sample_rows(views, row_count), dtype=np.float64).mean())


def can_quantize(views: Sequence[TensorView]) -> bool:
    """Return whether `views` (a matrix, or the same one of every expert) suit float16 scales."""
    peak = _estimate_peak(views)
    return peak == 0 or MIN_PEAK <= peak <= MAX_PEAK


def iter_matrices(layer: LayerSources) -> Iterable[Sequence[TensorView]]:
    """Yield the views of each matrix. Each projection of all routed experts counts as one."""
    yield from (matrix.rows for matrix in layer.matrices.values())
    if mixer := layer.mixer:
        yield from (list(run) for _, run in groupby(mixer.qkv, lambda view: view.tensor))
        yield from (matrix.rows for matrix in mixer.matrices.values())
        yield [mixer.out]
    if isinstance(layer.ffn, ExpertSources):
        groups = [layer.ffn.routed, [layer.ffn.shared] if layer.ffn.shared else []]
    else:
        groups = [[layer.ffn] if layer.ffn else []]
    for ffns in groups:
        yield from zip(*([*ffn.up, ffn.down] for ffn in ffns), strict=True)


def _split_rows(views: Sequence[TensorView], sizes: Sequence[int]) -> list[list[TensorView]]:
    """Split the concatenated rows of `views` into runs of `sizes`, and a remainder."""
    runs: list[list[TensorView]] = [[] for _ in range(len(sizes) + 1)]
    ends, row = [*accumulate(sizes), sum(view.row_count for view in views)], 0
    for view in views:
        for run, start, end in zip(runs, [0, *ends], ends, strict=False):
            start, end = max(start - row, 0), min(end - row, view.row_count)
            if start < end:
                run.append(view.slice_rows(start, end - start))
        row += view.row_count
    return runs


def _scale_views(views: Iterable[TensorView], factor: float) -> list[TensorView]:
    if factor == 1:
        return list(views)
    return [view.map(lambda values: values * np.float32(factor)) for view in views]


class _ColumnScaledTensor(LazyTensor):
    """`view` with each column multiplied by its entry in `factors`."""

    def __init__(self, view: TensorView, factors: np.ndarray) -> None:
        tensor = view.tensor
        super().__init__(tensor.name, tensor.path, (view.row_count, view.column_count))
        self._view, self._factors = view, factors.astype(np.float32)
        self.is_quantized = view.tensor.is_quantized

    def read_floats(self, rows: range, columns: range) -> np.ndarray:
        window = self._view.slice_rows(rows.start, len(rows)).transpose()
        values = window.slice_rows(columns.start, len(columns)).read().T
        return values * self._factors[columns.start : columns.stop]


def _split_heads(views: Sequence[TensorView], head_count: int) -> list[list[TensorView]]:
    row_count = sum(view.row_count for view in views)
    return _split_rows(views, [row_count // head_count] * head_count)[:head_count]


def _scale_heads(views: Sequence[TensorView], factors: np.ndarray) -> list[TensorView]:
    """Multiply equal runs of rows by one of `factors` each."""
    if (factors == factors[0]).all():
        return _scale_views(views, factors[0])
    heads = zip(_split_heads(views, len(factors)), factors, strict=True)
    return [view for head, factor in heads for view in _scale_views(head, factor)]


def _choose_factor(magnitude: float, bias: float) -> float:
    """Return a power of two that brings `magnitude` into the KV cache's range, or 1.

    A huge `bias` alone does not cause scaling, which would not preserve the values added to it.
    """
    if magnitude <= MAX_KV_MAGNITUDE:
        magnitude = max(magnitude, bias)
        if not 2.0**-60 < magnitude < MIN_KV_MAGNITUDE:  # anything smaller is dead
            return 1
    return 2.0 ** -round(math.log2(magnitude))


def _choose_head_factors(
    heads: Sequence[Sequence[TensorView]],
    biases: Sequence[TensorView],
    gain: float,
    layer_factor: float,
    measure_partners: Callable[[], np.ndarray],
    max_contribution: float = math.inf,
) -> np.ndarray:
    """Return `layer_factor` for each head, corrected where a live one would stay out of range.

    A head is live if the weights that multiply it, from `measure_partners`, compensate for its
    size.
    """
    sizes = np.array([gain * _estimate_rms(head, row_count=1) for head in heads])
    bias_values = np.concatenate([bias.read() for bias in biases] or [np.zeros((len(heads), 1))])
    bias_peaks = np.abs(bias_values).reshape(len(heads), -1).max(1).tolist()
    factors = np.ones(len(heads))
    for index, (head, bias) in enumerate(zip(heads, bias_peaks, strict=True)):
        if _choose_factor(sizes[index] * layer_factor, bias * layer_factor) != 1:
            sizes[index] = gain * _estimate_rms(head)  # the single row may be dead
            factors[index] = _choose_factor(sizes[index] * layer_factor, bias * layer_factor)
    if (factors != 1).any():
        contributions = sizes * measure_partners()
        is_dead = contributions <= MIN_LIVE_CONTRIBUTION * contributions.max()
        factors[is_dead | (contributions >= max_contribution)] = 1
    return factors * layer_factor


def rescale_kv(layer: LayerSources, attention: Attention, hidden_size: int) -> LayerSources:
    """Return an equivalent `layer` whose keys and values are within the KV cache's range.

    Keys are scaled by a power of two and queries by its inverse; likewise values and the output
    matrix.
    """
    vectors = dict(layer.vectors)
    if not layer.mixer or "value_norm" in vectors or attention.kv_layer is not None:
        return layer  # norms keep both in range
    kv_size = attention.kv_head_count * attention.head_dim
    sizes = [attention.output_size, kv_size, kv_size]
    weights = _split_rows(layer.mixer.qkv, sizes)
    biases = _split_rows([bias.transpose() for bias in vectors.get("qkv_bias", [])], sizes)
    gain = _estimate_rms(vectors["attention_norm"]) * math.sqrt(hidden_size)
    query, key, value = (gain * _estimate_rms(run) for run in weights[:3])
    key_bias, value_bias = (_estimate_peak(run) if run else 0 for run in biases[1:3])
    if has_norm := "key_norm" in vectors:
        query, key = (_estimate_rms(vectors[name]) for name in ("query_norm", "key_norm"))
        key_bias = 0

    # If the scores are huge too, float16 rounding would determine which key wins.
    k_scale = _choose_factor(key, key_bias) if query * key < MAX_KV_MAGNITUDE else 1
    v_scale = _choose_factor(value, value_bias)
    kv_heads, out = attention.kv_head_count, layer.mixer.out

    def measure_queries() -> np.ndarray:
        return gain * np.array([*map(_estimate_rms, _split_heads(weights[0], kv_heads))])

    def measure_outputs() -> np.ndarray:
        sample = out.slice_rows(0, min(out.row_count, MIN_SAMPLE_ROWS)).read().astype(np.float64)
        return np.sqrt(np.square(sample).reshape(len(sample), kv_heads, -1).mean((0, 2)))

    key_heads, value_heads = (_split_heads(run, kv_heads) for run in weights[1:3])
    key_factors = np.ones(1)
    if not has_norm:
        key_factors = _choose_head_factors(
            key_heads, biases[1], gain, k_scale, measure_queries, MAX_KV_MAGNITUDE
        )
    value_factors = _choose_head_factors(value_heads, biases[2], gain, v_scale, measure_outputs)
    if k_scale == 1 and (key_factors == 1).all() and (value_factors == 1).all():
        return layer
    factors = [1 / key_factors, key_factors, value_factors, np.ones(1)]

    def scale_runs(runs: list[list[TensorView]]) -> list[TensorView]:
        pairs = zip(runs, factors, strict=True)
        return [view for run, scale in pairs if run for view in _scale_heads(run, scale)]

    if has_norm:
        vectors["query_norm"] = _scale_views(vectors["query_norm"], 1 / k_scale)
        vectors["key_norm"] = _scale_views(vectors["key_norm"], k_scale)
    if "qkv_bias" in vectors:
        vectors["qkv_bias"] = [bias.transpose() for bias in scale_runs(biases)]
    if (value_factors != 1).any():
        column_factors = np.repeat(1 / value_factors, out.column_count // kv_heads)
        out = _ColumnScaledTensor(out, column_factors).as_view()
    return replace(layer, mixer=MixerSources(scale_runs(weights), out), vectors=vectors)
