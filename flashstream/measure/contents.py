"""`flashstream inspect`: what a store holds."""

from collections import Counter
from typing import Any

import numpy as np

from flashstream.architecture import Architecture, DenseFfn, RoutedFfn
from flashstream.planning.stored_model import StoredModel
from flashstream.store.roles import TableRole

UsageRates = dict[int, np.ndarray]  # by layer: the fraction of tokens that use each unit


def _describe_ffn(ffn: DenseFfn | RoutedFfn | None) -> str:
    if not ffn:
        return "no FFN"
    if isinstance(ffn, DenseFfn):
        return f"{ffn.neuron_count:,} {ffn.activation} neurons"
    router = ffn.router
    return f"{router.top_k} of {router.expert_count} experts of {_describe_ffn(ffn.expert)}"


def describe_ffns(architecture: Architecture) -> str:
    counts = Counter(_describe_ffn(layer.ffn) for layer in architecture.layers)
    if len(counts) == 1:
        return next(iter(counts))
    return " and ".join(f"{count} with {kind}" for kind, count in counts.items())


def describe_store(stored: StoredModel) -> dict[str, Any]:
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for part_name, part in stored.parts.items():
        for entry in part.entries.values():
            key = entry.table.key
            kind = key.name.replace(str(key.layer), "*", 1)  # one row for all the layers
            row = rows.setdefault(
                (part_name, kind),
                {"part": part_name, "table": kind, "chunks": 0, "bytes": 0, "encodings": []},
            )
            encodings = {matrix.encoding for matrix in entry.table.matrices.values()}
            row["chunks"] += entry.table.chunk_count
            row["bytes"] += entry.table.nbytes
            row["encodings"] = sorted({*row["encodings"], *encodings})
    info = stored.weights.info
    return {
        "name": info["name"],
        "quant": info["quant"],
        "model": info["model"],
        "chat_template": bool(info["text"]["chat_template"]),
        "skipped": info.get("skipped", []),
        "parts": {name: part.nbytes for name, part in stored.parts.items()},
        "tables": list(rows.values()),
    }


def get_neuron_usage_rates(stored: StoredModel) -> UsageRates:
    """Return the firing rates on the calibration text, or {} without a calibration."""
    layers = stored.ffn_tables if stored.predicts_neurons else {}
    return {layer: stored.read_statistics(layer).activation_rates for layer in layers}


def get_expert_usage_rates(stored: StoredModel) -> UsageRates:
    """Return the routing rates in this user's past runs, or {} if there were none."""
    counts = stored.usage_counts
    if counts is None:
        return {}
    ends = np.cumsum([table.chunk_count for table in stored.get_tables(TableRole.EXPERTS)])
    layers = zip(stored.architecture.routed_ffns.items(), np.split(counts, ends[:-1]), strict=True)
    return {
        layer: use_counts * ffn.router.top_k / max(use_counts.sum(), 1e-9)
        for (layer, ffn), use_counts in layers
    }
