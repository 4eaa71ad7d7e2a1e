"""The commands that write a store or a checkpoint."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flashstream.cli import options as o
from flashstream.cli import reports
from flashstream.errors import BudgetError, FlashStreamError
from flashstream.utils.sizes import MIB, parse_size
from flashstream.utils.terminal import ProgressBar, print_report

UserText = Annotated[
    Path | None, o.make_path_option("UTF-8 text like yours, used beside the default.")
]


def convert(
    model: Annotated[
        str, Argument(help="A checkpoint's directory, a GGUF file or a Hugging Face name.")
    ],
    store: Annotated[Path, o.make_path_argument("The output directory.")],
    quant: o.Quant = o.QuantChoice.q8,
    force: Annotated[bool, Option("--force", help="Replace a different store.")] = False,
    draft: o.Draft = None,
    lora: Annotated[str | None, Option(help="A PEFT adapter to merge in.")] = None,
    should_calibrate: Annotated[
        bool, Option("--calibrate/--no-calibrate", help="Fit predictors, for a ReLU model.")
    ] = True,
    memory: o.Memory = None,
    threads: o.Threads = None,
) -> None:
    """Lay a model's weights out in a store of your own. Run it again to resume."""
    from flashstream.checkpoint.resolve import open_source
    from flashstream.library import conversion

    budget, bar = parse_size(memory) if memory else None, ProgressBar(in_bytes=True)
    options = conversion.ConvertOptions(quant.value, budget, threads, force, draft, lora)
    with open_source(model, bar) as source:
        try:
            part = options.convert(source, store, bar)
        except BudgetError as error:
            defaults = o.LoadFlags().to_planner_options()
            inference_bytes = conversion.get_min_inference_budget(source, quant.value, defaults)
            min_bytes = max(error.minimum, inference_bytes)
            raise BudgetError(
                f"{error}. To convert and run it, the smallest that works is {min_bytes // MIB}M",
                min_bytes,
            ) from None
    print_report(conversion.format_summary(store, part))
    if draft:
        print_report(f"Its draft model is {draft}.")
    conversion.print_limitations(part)
    if should_calibrate and (predictors := conversion.add_predictors(store, budget, threads)):
        print(reports.format_calibration(predictors))


def calibrate(
    model: o.LocalModel,
    text: UserText = None,
    tokens: Annotated[int, Option(min=64, help="Held-out tokens of each kind of text.")] = 2000,
    memory: o.Memory = None,
    threads: o.Threads = None,
    mirror: o.Mirrors = None,
) -> None:
    """Measure what a model can skip: neurons, or experts that are not cached. It resumes."""
    from flashstream.calibration.calibrate import calibrate
    from flashstream.library.stores import open_local_store
    from flashstream.utils.files import read_text_file

    user_text = read_text_file(text) if text else None
    budget = parse_size(memory) if memory else None
    with open_local_store(model, budget) as store, ProgressBar() as bar:
        part = calibrate(store, user_text, budget, threads, tokens, bar, mirror)
    print(reports.format_calibration(part))


def relufy(
    model: Annotated[str, Argument(help="A SwiGLU checkpoint's path or Hugging Face name.")],
    out: Annotated[Path, o.make_path_argument("The output directory.")],
    sparsity: Annotated[float, Option(help="The fraction of zero activations.")] = 0.8,
    text: UserText = None,
    tokens: Annotated[int, Option(min=256, max=1 << 24, help="Training tokens.")] = 300_000,
    steps: Annotated[int, Option(min=10, help="Training steps for each layer.")] = 1500,
    as_json: o.Json = False,
) -> None:
    """Turn SiLU gates into ReLU, at a cost in quality. Run it again to resume."""
    if not find_spec("torch"):
        raise FlashStreamError("relufy needs torch; run pip install torch")
    from flashstream.relufy.convert import RelufyOptions, relufy
    from flashstream.utils.files import read_text_file

    options = RelufyOptions(sparsity, steps, tokens, read_text_file(text) if text else None)
    with ProgressBar() as bar:
        metrics = relufy(model, out, options, bar)
    print_report(json.dumps(metrics) if as_json else reports.format_relufy(str(out), metrics))
