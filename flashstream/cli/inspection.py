"""The commands that report on a model or a store."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from flashstream.cli import options as o
from flashstream.cli import reports
from flashstream.errors import StoreError
from flashstream.store.manifest import PREDICTORS, read_manifest
from flashstream.utils.paths import expand_user_path
from flashstream.utils.sizes import parse_size
from flashstream.utils.terminal import ProgressBar, print_report


def plan(
    model: o.AnyModel,
    memory: o.Memory = None,
    vram: Annotated[
        str | None, Option(help="Forecast a run on a GPU with this much memory, such as 6G.")
    ] = None,
    quant: o.AnyQuant = None,
    context: o.Context = None,
    threads: o.Threads = None,
    exact: o.Exact = False,
    max_kl: o.MaxKl = None,
    no_draft: o.NoDraft = False,
    mirror: o.Mirrors = None,
    as_json: o.Json = False,
) -> None:
    """Say whether a model will run here and how fast, before any weights are downloaded."""
    from flashstream.library import model_plans, stores

    options = o.LoadFlags(memory, context, threads, exact, max_kl, no_draft).to_planner_options()
    if vram is not None:
        options = replace(options, device="auto", vram=parse_size(vram))
    mirrors = mirror or []
    if stores.is_store(root := expand_user_path(model)):
        report = model_plans.plan_store(root, options, mirrors)
    elif entry := stores.find_library_entry(model, quant):
        report = model_plans.plan_store(entry.root, options, mirrors)
    else:
        request = stores.make_request(model, quant, None)
        report = model_plans.plan_checkpoint(request, options, mirrors)
    print_report(json.dumps(report) if as_json else reports.format_plan(report))


def inspect(
    model: o.LocalModel,
    html: Annotated[
        Path | None, o.make_path_option("Draw the plan, speed and usage on a page.")
    ] = None,
    memory: o.Memory = None,
    threads: o.Threads = None,
    max_kl: o.MaxKl = None,
    as_json: o.Json = False,
) -> None:
    """Show what a store holds."""
    from flashstream.library.stores import open_local_store
    from flashstream.measure.contents import describe_ffns, describe_store
    from flashstream.measure.forecast import measure_rates
    from flashstream.measure.page import render_page
    from flashstream.planning.stored_model import StoredModel
    from flashstream.streaming.usage import load_usage_counts

    options = o.LoadFlags(memory, threads=threads, max_kl=max_kl).to_planner_options()
    with open_local_store(model) as store:
        stored = load_usage_counts(StoredModel.open(store))
        description, ffns = describe_store(stored), describe_ffns(stored.architecture)
        report = json.dumps(description) if as_json else reports.format_contents(description, ffns)
        print_report(report)
        if html:
            rates = measure_rates(stored, store, options)
            html.write_text(render_page(stored, options, rates), "utf-8")


def evaluate(
    model: o.LocalModel,
    text: Annotated[
        Path | None,
        o.make_path_option("UTF-8 text to score. Default: held-out text of four kinds."),
    ] = None,
    reference: Annotated[
        str | None, Option(help="A checkpoint, name or store. Default: this store's exact path.")
    ] = None,
    tokens: Annotated[int | None, Option(min=2, help="Score only this many.")] = None,
    as_json: o.Json = False,
    exact: o.Exact = False,
    max_kl: o.MaxKl = None,
    memory: o.Memory = None,
    threads: o.Threads = None,
    mirror: o.Mirrors = None,
) -> None:
    """Measure perplexity, and what skipping or quantisation costs."""
    from flashstream.calibration.evaluate import EvalRequest, evaluate
    from flashstream.library.stores import find_library_entry, open_local_store
    from flashstream.utils.files import read_text_file

    options = o.LoadFlags(memory, threads=threads, exact=exact, max_kl=max_kl).to_planner_options()
    if reference and "/" not in reference and (entry := find_library_entry(reference)):
        reference = str(entry.root)  # owner/name is the original checkpoint
    request = EvalRequest(
        text=read_text_file(text) if text else None,
        max_kl=options.max_kl,
        reference=reference,
        max_tokens=tokens,
        budget=options.budget,
        threads=options.threads,
        mirrors=mirror,
    )
    with open_local_store(model) as store, ProgressBar() as bar:
        report = evaluate(store, request, bar)
    print(json.dumps(report) if as_json else reports.format_evaluation(report))


def _describe_verification(info: dict[str, Any]) -> str | None:
    """Describe the check of the download, which a store's own checksums do not cover."""
    from flashstream.checkpoint.provenance import is_verified

    if (verified := is_verified(info)) is None:
        return None
    if verified:
        return "matched the Hub's SHA-256"
    return (
        "was never verified against the Hub's SHA-256. If it came from the Hub, run the same pull "
        "or convert command again to check it."
    )


def verify(model: o.LocalModel) -> None:
    """Check every checksum of a store."""
    from flashstream.library.stores import open_local_store
    from flashstream.store.verify import find_corruption

    with open_local_store(model) as store, ProgressBar() as bar:
        parts = (parts_by_name := read_manifest(store)).values()
        error_messages = [
            message for part in parts for message in find_corruption(store, part, bar)
        ]
        if error_messages:
            remedy = "To repair it, run convert or pull again, or calibrate for predictors."
            raise StoreError("\n".join([*error_messages, remedy]))
    chunk_count = sum(entry.table.chunk_count for part in parts for entry in part.entries.values())
    print_report(f"{store} is intact: {chunk_count:,} chunks checked")
    for part_name, part in parts_by_name.items():
        if part_name != PREDICTORS and (status := _describe_verification(part.info)):
            print_report(f"The source of {part.info['name']} ({part_name}) {status}")
