"""Choose the scale and the codes of each group of weights."""

import numpy as np
from numba import float32, njit

from flashstream.store.dequantize import decode_levels
from flashstream.store.descriptors import ScaleSearch
from flashstream.store.layouts import GROUP, Matrix

_MAX_SCALE = 2.0**15
_compile = njit(cache=True, nogil=True, error_model="numpy", fastmath=True)


@_compile
def _compute_absmax_scales(groups: np.ndarray, scales: np.ndarray) -> None:
    bits = groups.view(np.int32)
    for group in range(len(groups)):
        max_bits = np.int32(0)
        for index in range(GROUP):
            max_bits = max(max_bits, np.int32(bits[group, index] & 0x7FFFFFFF))
        scales[group] = np.int32(max_bits).view(np.float32) / float32(127)


@_compile
def _round_codes(groups: np.ndarray, scales: np.ndarray, codes: np.ndarray) -> None:
    for group in range(len(groups)):
        inverse = float32(1) / scales[group] if scales[group] else float32(0)
        for index in range(GROUP):
            value = np.rint(groups[group, index] * inverse)
            codes[group, index] = np.int32(min(max(value, float32(-127)), float32(127)))


@njit(inline="always")
def _to_half_step_index(value: float) -> np.uint32:
    """Return the index of `value` in a nearest-level table with bins of width 0.5."""
    return np.uint32(min(max(value * float32(2) + float32(256), float32(0)), float32(511)))


@_compile
def _search_scales(
    groups: np.ndarray,
    peaks: np.ndarray,
    min_weight: float,
    nearest: np.ndarray,
    scales: np.ndarray,
) -> None:
    """Try a scale per entry of `peaks`, refit it by least squares, and keep the best."""
    for group in range(len(groups)):
        extreme = best = scales[group] = float32(0)
        for index in range(GROUP):
            if abs(groups[group, index]) > abs(extreme):
                extreme = groups[group, index]
        if abs(extreme) < 1e-8:
            continue
        if abs(extreme) > 1e8:  # the sums would overflow; the precision audit detects this scale
            scales[group] = extreme
            continue
        floor = extreme * extreme * min_weight
        for peak in peaks:
            inverse, cross, square = peak / extreme, float32(0), float32(0)
            for index in range(GROUP):
                level = nearest[_to_half_step_index(groups[group, index] * inverse)]
                weighted = level * (groups[group, index] * groups[group, index] + floor)
                cross += weighted * groups[group, index]
                square += weighted * level
            if cross * (cross / square) > best:
                best, scales[group] = cross * (cross / square), cross / square


@_compile
def _assign_codes(
    groups: np.ndarray, nearest: np.ndarray, scales: np.ndarray, codes: np.ndarray
) -> None:
    for group in range(len(groups)):
        inverse = float32(1) / scales[group] if scales[group] else float32(0)
        for index in range(GROUP):
            codes[group, index] = nearest[_to_half_step_index(groups[group, index] * inverse)]


def _to_float16(scales: np.ndarray) -> np.ndarray:
    """Saturate `scales`. The precision audit detects that, and stores the layer as floats."""
    return scales.clip(-_MAX_SCALE, _MAX_SCALE).astype(np.float16)


def _quantize_by_rounding(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scales, codes = np.empty(len(groups), np.float32), np.empty(groups.shape, np.int8)
    _compute_absmax_scales(groups, scales)
    stored = _to_float16(scales)
    # A subnormal scale may be rounded down so far that the largest weights would be clipped.
    stored.view(np.uint16)[stored.astype(np.float32) * 127.5 < scales * 127] += 1
    _round_codes(groups, stored.astype(np.float32), codes)
    return codes, stored


def _quantize_by_search(
    groups: np.ndarray, matrix: Matrix, search: ScaleSearch
) -> tuple[np.ndarray, np.ndarray]:
    scales, codes = np.empty(len(groups), np.float32), np.empty(groups.shape, np.int8)
    all_codes = np.arange(1 << matrix.descriptor.bits, dtype=np.uint8)
    coefficient = matrix.block_format.scaling.scale.coefficient
    levels = decode_levels(all_codes, matrix.block_format, matrix.levels) * coefficient
    nearest = np.abs((np.arange(512)[:, None] - 255.5) / 2 - levels).argmin(axis=1)
    peaks, floor = np.array(search.peaks, np.float32), np.float32(search.importance_floor)
    _search_scales(groups, peaks, floor, levels[nearest].astype(np.float32), scales)
    stored = _to_float16(scales)
    _assign_codes(groups, nearest.astype(np.int8), stored.astype(np.float32), codes)
    return codes, stored


def quantize(values: np.ndarray, matrix: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 codes and float16 scales for the groups along the last axis of `values`."""
    groups = np.ascontiguousarray(values).reshape(-1, GROUP)
    if search := matrix.descriptor.search:
        codes, scales = _quantize_by_search(groups, matrix, search)
    elif matrix.descriptor.bits == 8:
        codes, scales = _quantize_by_rounding(groups)
    else:
        raise ValueError(f"weights cannot be quantised to {matrix.encoding}")
    return codes.view(np.uint8).reshape(values.shape), scales.reshape(len(values), -1)
