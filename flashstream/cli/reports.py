"""Format the commands' results as text."""

from types import SimpleNamespace
from typing import Any

from flashstream.store.manifest import StorePart
from flashstream.utils.sizes import MIB, format_size, format_sizes


def format_table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in (header, *rows))


def _format_tolerances(measurements: list[dict[str, Any]]) -> str:
    kinds = list(measurements[0]["kinds"])
    rows = []
    for entry in measurements:
        settings = [f"{entry['share']:.0%}", f"{entry['leeway']:g}", f"{entry['missed']:.0%}"]
        divergences = [f"{entry['kinds'][kind]['kl']:.2g}" for kind in kinds]
        rows.append([*settings, *divergences, f"{entry['kl_bound']:.3g}"])
    return (
        "KL divergence from the exact path when cached experts are favoured.\n"
        "A higher tolerance skips more of the experts that would have to be read:\n"
        + format_table(["cached", "tolerance", "uses that miss", *kinds, "needs --max-kl"], rows)
    )


def format_calibration(part: StorePart) -> str:
    if "leeways" in part.info:
        return _format_tolerances(part.info["leeways"])
    levels = part.info["levels"]
    kinds = list(levels[0]["kinds"])
    rows = []
    for level in levels:
        divergences = [f"{level['kinds'][kind]['kl']:.2g}" for kind in kinds]
        max_kl = f"{level['kl_bound'] * 1.005:.3g}"  # so that it is never rounded below the bound
        rows.append([f"{level['density']:.1%}", f"{level['recall']:.2%}", *divergences, max_kl])
    return (
        f"Predictors ({format_size(part.nbytes)}): {', '.join(part.info['predictors'])}\n"
        "KL divergence from the exact path on held-out text:\n"
        + format_table(["density", "recall", *kinds, "needs --max-kl"], rows)
    )


def format_evaluation(metrics: dict[str, Any]) -> str:
    text = (
        f"{metrics['tokens']:,} tokens, {metrics['mode']}: perplexity {metrics['perplexity']:.3f} "
        f"(reference {metrics['reference_perplexity']:.3f}), KL {metrics['kl']:.3g}, "
        f"top-1 agreement {metrics['top1_agreement']:.2%}"
    )
    if kinds := metrics.get("kinds"):
        columns = ["perplexity", "reference_perplexity", "kl"]
        rows = [[kind, *(f"{entry[n]:.4g}" for n in columns)] for kind, entry in kinds.items()]
        text += "\n" + format_table(["text", "perplexity", "reference", "KL"], rows)
    if "leeway" in metrics:
        text += (
            f"\nWith {metrics['share']:.0%} of experts cached, and a tolerance of "
            f"{metrics['leeway']:.2f} for skipping the others."
        )
    names = ["recall", "precision", "density"]
    rows = [[str(row["layer"]), *(f"{row[n]:.2%}" for n in names)] for row in metrics["layers"]]
    if metrics["mode"] == "predicted":
        text += "\n" + format_table(["layer", *names], rows)
    return text


def format_bench(metrics: dict[str, Any]) -> str:
    run = SimpleNamespace(**metrics)
    times = [[name, f"{ms:.2f}"] for name, ms in run.ms_per_token.items()]
    return (
        f"Disk: {run.disk_bytes_per_s / 1e9:.2f} GB/s, and {run.request_s * 1e6:.0f} us a request "
        f"({run.reader}). RAM: {run.ram_bytes_per_s / 1e9:.0f} GB/s.\n"
        f"Prefill: {run.prefill_tok_s:.1f} tok/s. Decode: {run.decode_tok_s:.2f} tok/s, "
        f"{run.tokens_per_pass:.2f} tokens a pass.\n"
        f"That is {run.share_of_limit:.0%} of the limit of {run.limit_tok_s:.2f} tok/s, "
        f"which the {run.limited_by} sets.\n"
        f"Read for each token: {run.read_bytes_per_token / 1e6:.1f} MB, where an optimal cache "
        f"would read {run.optimal_bytes_per_token / 1e6:.1f} MB.\n"
        f"Each token has {run.one_thread_ms_per_token:.2f} ms of work that threads cannot share.\n"
        + format_table(["time for each token", "ms"], times)
    )


def format_relufy(output_directory: str, metrics: dict[str, dict[str, Any]]) -> str:
    rows = []
    for kind, entry in metrics.items():
        before, after = entry["reference_perplexity"], entry["perplexity"]
        perplexities = [f"{before:.2f}", f"{after:.2f}", f"{after / before - 1:+.0%}"]
        rows.append([kind, f"{entry['sparsity']:.1%}", *perplexities, f"{entry['kl']:.3g}"])
    header = ["held-out text", "zeros", "perplexity before", "after", "change", "KL"]
    return f"{output_directory} is ready for convert.\n{format_table(header, rows)}"


def _format_speed(tok_s: float) -> str:
    return f"about {tok_s:{',.0f' if tok_s >= 10 else '.2g'}} tokens a second"


def _format_plan_summary(plan: SimpleNamespace) -> str:
    budget = format_size(plan.budget_bytes)
    if not plan.runs:
        min_budget = format_size(plan.smallest_budget_bytes)
        return f"{plan.name} will not run in {budget} of memory: it needs {min_budget} or more."
    speed = f"at {_format_speed(plan.decode_tok_s)}"
    if not plan.fits_on_disk:
        return f"{plan.name} will not fit on this disk; if it did, it would run {speed}."
    if plan.gpu:
        vram = f"{format_size(plan.gpu['budget_bytes'])} of VRAM on a {plan.gpu['name']}"
        return f"{plan.name} would run {speed}, in {budget} of memory and {vram}."
    return f"{plan.name} will run here, {speed}, in {budget} of memory."


def _format_disk_usage(plan: SimpleNamespace) -> str:
    sizes = plan.disk_bytes, plan.download_bytes, plan.needed_disk_bytes, plan.free_disk_bytes
    store, download, required, free = format_sizes(*sizes)
    if not plan.needed_disk_bytes:
        return f"It takes {store} on disk; {free} is free."
    if not plan.download_bytes:
        return f"There is nothing to download. It needs {store} of disk; {free} is free."
    return (
        f"The download is {download}. It needs {required} of disk, and {store} afterwards; "
        f"{free} is free."
    )


def _format_quants(quants: list[dict[str, Any]]) -> str:
    keys = ("download_bytes", "disk_bytes")
    sizes = format_sizes(*(entry[key] for entry in quants for key in keys))
    rows = []
    for entry, download, disk in zip(quants, sizes[::2], sizes[1::2], strict=True):
        speed = f"{entry['decode_tok_s']:.3g}" if entry["runs"] else "needs more memory"
        rows.append([entry["quant"], download, disk, speed if entry["fits_on_disk"] else "no room"])
    table = format_table(["quant", "download", "on disk", "tok/s"], rows)
    return f"Its quants, with the others scaled from this one by their size:\n{table}"


def _format_gpu_traffic(plan: SimpleNamespace) -> str:
    gpu = SimpleNamespace(**plan.gpu)
    text = f"It uploads {gpu.upload_bytes_per_token / MIB:,.0f} MiB a pass."
    if gpu.vram_hit_rate is not None:
        text += (
            f" Of the experts used, {gpu.vram_hit_rate:.0%} are in VRAM and "
            f"{gpu.ram_hit_rate:.0%} in RAM."
        )
    if plan.cpu_decode_tok_s:
        text += f" The CPU alone would give {_format_speed(plan.cpu_decode_tok_s)}."
    return f"{text}\n"


def _format_plan_details(plan: SimpleNamespace) -> str:
    parts = {
        "in VRAM": plan.gpu["weight_bytes"] if plan.gpu else 0,
        "kept in RAM": plan.pinned_bytes,
        "cached": plan.cached_bytes,
        "streamed": plan.streamed_bytes,
    }
    prompt_s = f"{plan.prompt_s:,.0f}" if plan.prompt_s >= 100 else f"{plan.prompt_s:.3g}"
    return (
        f"It runs in {format_size(plan.smallest_budget_bytes)} or more. "
        f"In {format_size(plan.budget_bytes)}: "
        + ", ".join(f"{format_size(size)} {name}" for name, size in parts.items() if size > 0)
        + f"; a context of up to {plan.context:,} tokens; {plan.mode}.\n"
        f"It reads {plan.read_bytes_per_token / MIB:,.0f} MiB a pass, and takes {prompt_s} s for a "
        f"prompt of {plan.prompt_tokens:,} tokens.\n"
        + (_format_gpu_traffic(plan) if plan.gpu else "")
        + f"The disk gives {plan.disk_bytes_per_s / 2**30:.2f} GiB/s, and RAM "
        f"{plan.ram_bytes_per_s / 2**30:.0f} GiB/s.\nThis assumes:\n"
        + "\n".join(f"- {assumption}" for assumption in plan.assumptions)
    )


def format_plan(report: dict[str, Any]) -> str:
    plan = SimpleNamespace(**{"gpu": None, **report})
    summary = [_format_plan_summary(plan), _format_disk_usage(plan)]
    if plan.suggestion:
        summary.append(f"A smaller one will fit: flashstream pull {plan.suggestion}")
    sections = ["\n".join(summary)]
    if "quants" in report:
        sections.append(_format_quants(plan.quants))
    if plan.runs:
        sections.append(_format_plan_details(plan))
    return "\n\n".join(sections)


def _describe_store_state(model: dict[str, Any]) -> str:
    draft, is_unverified = " with a draft" * bool(model["draft"]), model["verified"] is False
    return model["problem"] or model["quant"] + draft + ", unverified" * is_unverified


def format_library(models: list[dict[str, Any]]) -> str:
    names = [", ".join(model["names"]) for model in models]
    width = max(map(len, ["name", *names]))
    rows = []
    for model, name in zip(models, names, strict=True):
        size = format_size(model["size_bytes"])
        last_used = model["last_used"][:16].replace("T", " ")
        rows.append([name.ljust(width), size, _describe_store_state(model), last_used])
    return format_table(["name".ljust(width), "size", "quant", "last used"], rows)


def format_contents(description: dict[str, Any], ffns: str) -> str:
    model = SimpleNamespace(**description["model"])
    rows = []
    for table in description["tables"]:
        encodings, size = " ".join(table["encodings"]), format_size(table["bytes"])
        rows.append([table["part"], table["table"], encodings, f"{table['chunks']:,}", size])
    return (
        f"{description['name']} ({model.family}, {description['quant']}): "
        f"{model.layers} layers of width {model.hidden:,}, "
        f"{ffns}, context {model.max_context:,}, "
        f"{'a' if description['chat_template'] else 'no'} chat template\n"
        + ", ".join(f"{name} {format_size(size)}" for name, size in description["parts"].items())
        + f"\n{format_table(['part', 'table', 'encodings', 'chunks', 'size'], rows)}"
    )
