"""The commands. Each imports its dependencies when it runs, to keep start-up small and fast."""

import sys
from typing import Annotated

import typer

from flashstream.cli import conversion, inspection, library, running, serve
from flashstream.cli.option_groups import flatten_option_groups
from flashstream.errors import FlashStreamError
from flashstream.utils.terminal import print_note

HELP = """Run language models larger than RAM by streaming their weights from SSD.

A model runs from a store: a directory with its weights laid out for streaming. The first use of a \
name fetches the model into a store in your library, and later ones need no network. For example:

\b
  flashstream plan HuggingFaceTB/SmolLM2-1.7B-Instruct
  flashstream chat HuggingFaceTB/SmolLM2-1.7B-Instruct --memory 900M
  cat a.py | flashstream generate SmolLM2-1.7B-Instruct "Explain this"
"""

app = typer.Typer(
    help=HELP,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"flashstream {version('flashstream')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


_RUNNING, _LIBRARY, _STORES = "Running a model", "The library", "Working on a store"
app.command(rich_help_panel=_RUNNING)(inspection.plan)
app.command(rich_help_panel=_RUNNING)(flatten_option_groups(running.chat))
app.command(rich_help_panel=_RUNNING)(flatten_option_groups(running.generate))
app.command(rich_help_panel=_RUNNING)(flatten_option_groups(serve.serve))
app.command(rich_help_panel=_LIBRARY)(library.pull)
app.command("list", rich_help_panel=_LIBRARY)(library.list_models)
app.command(rich_help_panel=_LIBRARY)(library.rm)
app.command(rich_help_panel=_STORES)(conversion.convert)
app.command(rich_help_panel=_STORES)(inspection.inspect)
app.command(rich_help_panel=_STORES)(inspection.verify)
app.command(rich_help_panel=_STORES)(flatten_option_groups(running.bench))
app.command(rich_help_panel=_STORES)(conversion.calibrate)
app.command("eval", rich_help_panel=_STORES)(inspection.evaluate)
app.command(rich_help_panel=_STORES)(conversion.relufy)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="flashstream")
    except (FlashStreamError, OSError, MemoryError) as error:
        print_note(f"error: {error}")
        sys.exit(1)
