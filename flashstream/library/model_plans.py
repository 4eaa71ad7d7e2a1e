"""`flashstream plan`: a model's forecast, its disk requirements, and smaller variants that fit."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from flashstream.checkpoint.resolve import make_local_source, resolve_hub_name
from flashstream.checkpoint.source import CheckpointSource
from flashstream.library.conversion import make_weightless_model
from flashstream.library.request import StoreRequest
from flashstream.measure.forecast import make_forecast, make_scaled_forecast, measure_rates
from flashstream.planning.options import PlanOptions
from flashstream.planning.stored_model import StoredModel
from flashstream.streaming.usage import load_usage_counts
from flashstream.systems import machine
from flashstream.utils.files import get_free_disk_bytes
from flashstream.utils.hub_names import HubName
from flashstream.utils.progress import ignore_progress

PlanReport = dict[str, Any]


def _open_hub_checkpoint(
    name: HubName, cleanup: ExitStack
) -> tuple[CheckpointSource, dict[str, int], str | None]:
    """Return the checkpoint, the sizes of its repository's GGUF files by quant, and its quant."""
    from flashstream.checkpoint.formats import files
    from flashstream.checkpoint.hub import file_selection, workspace
    from flashstream.checkpoint.hub.repository import Repository

    directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    work_directory = Path(cleanup.enter_context(directory))
    cleanup.enter_context(workspace.hide_work_directory(work_directory, name))
    repository = Repository(name, work_directory / workspace.FILES)
    ggufs = sorted(files.exclude_side_files(repository.ggufs), key=repository.get_gguf_bytes)
    is_checkpoint = file_selection.has_checkpoint(name, repository.listing.sizes)
    has_default = file_selection.match_tag(ggufs, file_selection.DEFAULT_GGUF_QUANT)
    if ggufs and not (name.tag or is_checkpoint or has_default):
        repository.gguf = ggufs[len(ggufs) // 2]
    source = workspace.make_hub_source(repository, work_directory, ignore_progress)
    tags = (file_selection.get_tag(gguf, repository.ggufs) for gguf in ggufs)
    sizes = dict(zip(tags, map(repository.get_gguf_bytes, ggufs), strict=True))
    assert source.hub_record
    return source, sizes if repository.gguf else {}, source.hub_record["tag"]


def _add_disk_requirements(
    report: PlanReport, download_bytes: int, working_bytes: int
) -> PlanReport:
    """Add the disk space that pulling a model into the library requires."""
    required_bytes = report["disk_bytes"] + working_bytes
    available_bytes = get_free_disk_bytes(machine.get_stores_directory())
    return report | {
        "download_bytes": download_bytes,
        "needed_disk_bytes": required_bytes,
        "free_disk_bytes": available_bytes,
        "fits_on_disk": required_bytes <= available_bytes,
    }


def _is_feasible(report: PlanReport) -> bool:
    return report["runs"] and report["fits_on_disk"]


def plan_store(root: Path, options: PlanOptions, mirrors: Sequence[Path] = ()) -> PlanReport:
    stored = load_usage_counts(StoredModel.open(root))
    report = make_forecast(stored, options, measure_rates(stored, root, options, mirrors))
    no_download = {"download_bytes": 0, "needed_disk_bytes": 0, "fits_on_disk": True}
    return report | no_download | {"free_disk_bytes": get_free_disk_bytes(root), "suggestion": None}


def plan_checkpoint(
    request: StoreRequest, options: PlanOptions, mirrors: Sequence[Path] = ()
) -> PlanReport:
    with ExitStack() as cleanup:
        name = resolve_hub_name(request.model)
        if name:
            source, gguf_bytes, source_tag = _open_hub_checkpoint(name, cleanup)
        else:
            source, gguf_bytes, source_tag = make_local_source(request.model), {}, None
        stored = make_weightless_model(source, request.quant)
        q4_model = make_weightless_model(source, "q4")
    rates = measure_rates(stored, None, options, mirrors)
    transfer_bytes = source.download_bytes, source.working_bytes
    report = _add_disk_requirements(make_forecast(stored, options, rates), *transfer_bytes)

    smaller: dict[str, PlanReport] = {}  # by the arguments of `pull`, in ascending size
    if name and len(gguf_bytes) > 1 and source_tag in gguf_bytes:
        report["quants"] = []
        for tag, nbytes in gguf_bytes.items():
            variant = report
            if tag != source_tag:
                size_ratio = nbytes / gguf_bytes[source_tag]
                scaled = make_scaled_forecast(stored, options, rates, size_ratio)
                variant = _add_disk_requirements(scaled, nbytes, source.working_bytes)
            keys = "download_bytes", "disk_bytes", "fits_on_disk", "runs", "decode_tok_s"
            report["quants"].append({"quant": tag} | {key: variant[key] for key in keys})
            if nbytes < gguf_bytes[source_tag]:
                smaller[str(name._replace(tag=tag))] = variant
    elif q4_model.weights.nbytes < stored.weights.nbytes:
        variant = make_forecast(q4_model, options, replace(rates, kernels={}))
        smaller[f"{request.model} --quant q4"] = _add_disk_requirements(variant, *transfer_bytes)
    feasible = [arguments for arguments, variant in smaller.items() if _is_feasible(variant)]
    return report | {"suggestion": feasible[-1] if feasible and not _is_feasible(report) else None}
