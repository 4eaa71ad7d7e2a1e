"""Persists expert usage counts in the cache directory, so that the next run starts warm.

A second file holds the measured miss rate, which `plan` uses, and a third holds what the expert
predictor has learned.
"""

import struct
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from flashstream.planning.miss_rates import MeasuredMissRate
from flashstream.planning.stored_model import StoredModel
from flashstream.store.roles import TableRole
from flashstream.systems import machine
from flashstream.utils.cache_files import read_cache_file, write_cache_file

MAX_USAGE_COUNT = 20_000  # of one expert; beyond it, all counts are scaled down
_MISS_RATE_SUFFIX, _MISS_RATE_FORMAT = ".reuse", struct.Struct("<2d")
_PREDICTOR_SUFFIX = ".predictor"


def get_usage_path(model: StoredModel) -> Path:
    return machine.get_usage_directory() / model.weights.content_hash


def _count_experts(model: StoredModel) -> int:
    """Count the experts, except those for multi-token prediction, which not every run loads."""
    return sum(table.chunk_count for table in model.get_tables(TableRole.EXPERTS))


def load_usage_counts(model: StoredModel) -> StoredModel:
    """Return `model` with its saved usage. A missing or corrupt file is ignored, being a hint."""
    expert_count = _count_experts(model)
    data = read_cache_file(get_usage_path(model)) if expert_count else None
    if data is None or len(data) != 4 * expert_count or not any(data):
        return model
    model = replace(model, usage_counts=np.frombuffer(data, np.float32), measured_miss_rate=None)
    data = read_cache_file(get_usage_path(model).with_suffix(_MISS_RATE_SUFFIX)) or b""
    if len(data) != _MISS_RATE_FORMAT.size:
        return model
    return replace(model, measured_miss_rate=MeasuredMissRate(*_MISS_RATE_FORMAT.unpack(data)))


def save_usage(model: StoredModel, counts: np.ndarray, miss_rate: MeasuredMissRate | None) -> None:
    """Save the sum of `counts` and the model's own usage counts, and any `miss_rate`."""
    path, counts = get_usage_path(model), counts[: _count_experts(model)]
    counts = counts if model.usage_counts is None else model.usage_counts + counts
    counts = counts * np.float32(MAX_USAGE_COUNT / max(counts.max(), MAX_USAGE_COUNT))
    with suppress(OSError):
        write_cache_file(path, counts.tobytes())
        if miss_rate:
            data = _MISS_RATE_FORMAT.pack(*miss_rate)
            write_cache_file(path.with_suffix(_MISS_RATE_SUFFIX), data)


def load_predictor_parameters(model: StoredModel, parameters: np.ndarray) -> None:
    """Overwrite `parameters` with the saved ones, unless those are missing or corrupt."""
    data = read_cache_file(get_usage_path(model).with_suffix(_PREDICTOR_SUFFIX))
    if data and len(data) == parameters.nbytes:
        saved = np.frombuffer(data, parameters.dtype)
        np.copyto(parameters, saved, where=np.isfinite(saved).all())


def save_predictor_parameters(model: StoredModel, parameters: np.ndarray) -> None:
    with suppress(OSError):
        write_cache_file(get_usage_path(model).with_suffix(_PREDICTOR_SUFFIX), parameters.tobytes())
