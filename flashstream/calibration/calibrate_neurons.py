"""Calibrates a dense model: fits each layer's predictor, reorders neurons, and measures levels."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from flashstream.assembly import CPU_ONLY
from flashstream.calibration import fit, loading, neuron_traces
from flashstream.calibration.corpus import SAMPLE_TOKENS
from flashstream.calibration.job import CalibrationJob, summarize_quality
from flashstream.calibration.neuron_traces import SHUFFLE_RANGE, count_requests
from flashstream.calibration.observe import LayerObserver, read_disk_order, read_neuron_chunks
from flashstream.calibration.scoring import Trial
from flashstream.calibration.stage import write_floats, write_stages
from flashstream.planning.options import PlanOptions
from flashstream.planning.planner import compute_min_budget
from flashstream.planning.requirements import estimate_selection_bytes
from flashstream.planning.statistics import NeuronStatistics
from flashstream.planning.stored_model import CalibrationLevel, StoredModel
from flashstream.store.layouts import SECTOR
from flashstream.store.manifest import WEIGHTS, StorePart
from flashstream.store.roles import TableKey, TableRole
from flashstream.store.writer import StoreWriter, pad_to_chunks
from flashstream.utils.files import sync_file
from flashstream.utils.sizes import MIB

MEAN_DENSITIES = (0.78, 0.7, 0.65, 0.6)  # of the levels, if neurons are ranked by magnitude
LIBRARY_BYTES = 260 * MIB  # Numba, zarr-python and BLAS's buffers
TRACE_TOKENS = 1024  # of held-out text, for the cache curves
MAX_REQUEST_RATIO = 0.97  # of a new disk order to the current one, for it to be written


def _estimate_fitting_bytes(stored: StoredModel) -> int:
    """Estimate the peak size of the arrays of `LayerObservations` and of the fit."""
    width, peaks = stored.architecture.hidden_size, []
    for ffn in stored.architecture.dense_ffns.values():
        row_count = 3.5 * (ffn.neuron_count if ffn.has_exact_zeros else ffn.up_row_count)
        sample_bytes = (SAMPLE_TOKENS + TRACE_TOKENS) * (20 * ffn.neuron_count + 16 * width)
        peaks.append(4 * width * (row_count + 8 * width) + sample_bytes)
    return int(max(peaks))


def _estimate_measuring_bytes(stored: StoredModel) -> int:
    """Estimate what scoring needs beside the model, before the predictors are fitted."""
    ffns = stored.architecture.dense_ffns.values()
    bias_bytes = sum(4 * ffn.up_row_count + 2 * SECTOR for ffn in ffns)
    return loading.estimate_scoring_bytes(stored) + estimate_selection_bytes(stored) + bias_bytes


def get_step_options(stored: StoredModel, options: PlanOptions) -> tuple[PlanOptions, PlanOptions]:
    """Return the options for fitting, with a window in one pass, and for measuring, with logits."""
    peak_bytes = max(_estimate_fitting_bytes(stored), _estimate_measuring_bytes(stored))
    options = options.add_overhead(LIBRARY_BYTES + peak_bytes)
    token_count = loading.get_window_tokens(stored)
    return replace(options, min_pass_tokens=token_count, min_pass_outputs=0), options


def assume_reordered(stored: StoredModel) -> StoredModel:
    """Return `stored` as if reordered, for planning: whole shuffled ranges need larger slots."""
    entries = dict(stored.weights.entries)
    for table in stored.ffn_tables.values():
        reordered = replace(table, shuffle_window=SHUFFLE_RANGE)
        entries[table.name] = replace(entries[table.name], table=reordered)
    weights = replace(stored.weights, entries=entries)
    return replace(stored, parts={**stored.parts, WEIGHTS: weights})


def _reorder_neurons(
    writer: StoreWriter, stored: StoredModel, layer: int, misses: np.ndarray, fit_count: int
) -> float:
    """Reorder by the first `fit_count` tokens of `misses`, if that saves requests on the rest.

    Return the clustering: the requests with the stored order, over those with a random one.
    """
    table, held_out = stored.ffn_tables[layer], misses[fit_count:]
    request_count = count_requests(held_out, read_disk_order(stored, layer).argsort())
    order = neuron_traces.order_by_coactivation(misses[:fit_count])
    if (new_count := count_requests(held_out, order)) < MAX_REQUEST_RATIO * request_count:
        request_count, table = new_count, replace(table, shuffle_window=SHUFFLE_RANGE)
        batches = read_neuron_chunks(stored, layer, SHUFFLE_RANGE)
        chunks = (batch[order[start : start + SHUFFLE_RANGE] - start] for start, batch in batches)
        writer.require_space(table.nbytes)
        disk_order = order.argsort().astype("<i4").view(np.uint8)
        order_chunks = [pad_to_chunks(table.order_table, disk_order[None])]
        writer.replace_weights([(table, chunks), (table.order_table, order_chunks)])
    counts = held_out.sum(1)
    return request_count / max(float((counts * (1 - counts / table.chunk_count)).mean()), 1e-9)


def _fit_layer(
    job: CalibrationJob, stored: StoredModel, layer: int, data: fit.LayerObservations
) -> None:
    """Fit and write the predictor and the statistics of `layer`."""
    fit_count = sum(map(len, job.corpus.sample_windows))  # the sample's other tokens are held out
    writer, is_relu = job.writer, data.ffn.has_exact_zeros
    result = (fit.fit_sign_predictor if is_relu else fit.fit_magnitude_predictor)(data, fit_count)
    is_firing = data.magnitudes > (0 if is_relu else result.activation_thresholds)
    margins = result.margins.astype(np.float32)
    typical_trace = margins > result.thresholds[len(result.thresholds) // 2]
    by_frequency = np.argsort(-typical_trace[:fit_count].sum(0), kind="stable")
    traces = [margins[fit_count:] > threshold for threshold in result.thresholds]
    traces += [is_firing[fit_count:]] * is_relu
    curves = np.stack([neuron_traces.compute_cache_curves(t, by_frequency) for t in traces], 1)
    del margins, traces
    misses = neuron_traces.compute_typical_misses(typical_trace, by_frequency)
    clustering = _reorder_neurons(writer, stored, layer, misses, fit_count)
    statistics = NeuronStatistics(
        by_frequency,
        is_firing.mean(0),
        result.scored_neurons,
        result.base,
        result.slope,
        result.thresholds,
        result.losses,
        result.activation_thresholds,
        curves[0],
        curves[1],
        np.array([clustering]),
    )
    roles = (TableRole.PREDICTOR_IN, TableRole.PREDICTOR_OUT)[-len(result.stages) :]
    for role, stage in zip(roles, result.stages, strict=True):
        write_stages(writer, TableKey(role, layer), {"rows": stage})
    if result.bias is not None:
        write_floats(writer, TableKey(TableRole.PREDICTOR_BIAS, layer), {"rows": result.bias})
    write_floats(writer, TableKey(TableRole.STATISTICS, layer), statistics.to_arrays())


def _fit_layers(job: CalibrationJob, options: PlanOptions) -> None:
    stored, corpus = job.get_stored_model(), job.corpus
    options, _ = get_step_options(stored, options)
    # One layer is in use at a time, so more memory for weights would gain nothing.
    max_budget = compute_min_budget(stored, options, CPU_ONLY) + 64 * MIB
    options = replace(options, budget=min(options.budget, max_budget))
    layer_count, length = len(stored.architecture.layers), TRACE_TOKENS // len(corpus.held_out)
    windows = corpus.sample_windows + [kind[0][:length] for kind in corpus.held_out.values()]
    with ExitStack() as cleanup:
        decoder, _ = loading.create_decoder(stored, options, cleanup)
        observer = LayerObserver(stored, decoder, corpus.moment_windows, windows)
        for layer in range(job.journal.get("layers", 0), layer_count):
            job.progress("Fitting predictors", layer, layer_count)
            source, target = (job.scratch_directory / f"states-{n % 2}" for n in (layer, layer + 1))
            _fit_layer(job, stored, layer, observer.observe_layer(layer, source, target))
            sync_file(target)
            job.save_progress(layers=layer + 1)


def _choose_levels(stored: StoredModel) -> list[CalibrationLevel]:
    """Choose each level's "rungs": a threshold index for each layer, or None for all neurons."""
    layers = range(len(stored.architecture.layers))
    if stored.architecture.has_exact_zeros:
        return [{"rungs": [index for _ in layers]} for index in range(len(fit.RECALLS))]
    statistics = [stored.read_statistics(layer) for layer in layers]
    densities = np.array([[1, *map(s.compute_density, range(len(s.losses)))] for s in statistics])
    losses = np.array([[0, *s.losses] for s in statistics])
    # Search for the Lagrange multiplier whose minimum loss has each mean density.
    choices = [(losses + factor * densities).argmin(1) for factor in np.geomspace(1e-8, 10, 2000)]
    means = np.array([densities[layers, choice].mean() for choice in choices])
    return [
        {"rungs": [int(n) - 1 if n else None for n in choices[np.abs(means - mean).argmin()]]}
        for mean in MEAN_DENSITIES
    ]


def _measure_levels(job: CalibrationJob, options: PlanOptions) -> list[CalibrationLevel]:
    stored = job.get_stored_model()
    levels = _choose_levels(stored)
    trials = [Trial.from_level(stored, level) for level in levels]
    with ExitStack() as cleanup:
        scorer = loading.create_scorer(stored, options.add_overhead(LIBRARY_BYTES), cleanup)
        results = job.measure_trials(scorer, trials)
    for level, result in zip(levels, results, strict=True):
        level |= summarize_quality(result)
        by_kind = [metrics.pop("layers") for metrics in level["kinds"].values()]
        recalls = np.array([[layer["recall"] for layer in kind] for kind in by_kind])
        level["layers"], level["recall"] = recalls.mean(0).tolist(), float(recalls.mean())
        level["density"] = float(np.mean([layer["density"] for kind in by_kind for layer in kind]))
    return levels


def _describe_predictor(stored: StoredModel, layer: int) -> str:
    if low_rank := stored.entries.get(TableKey(TableRole.PREDICTOR_IN, layer)):
        return f"rank {low_rank.table.matrices['rows'].vector_count}"
    return stored.entries[TableKey(TableRole.PREDICTOR_OUT, layer)].table.matrices["rows"].encoding


def calibrate_neurons(job: CalibrationJob, options: PlanOptions) -> StorePart:
    _fit_layers(job, options)
    levels, stored = _measure_levels(job, options), job.get_stored_model()
    predictors = [_describe_predictor(stored, layer) for layer in stored.ffn_tables]
    return job.commit({"levels": levels, "predictors": predictors})
