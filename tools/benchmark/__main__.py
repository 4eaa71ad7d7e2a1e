"""Run benchmark cases, and print their results as Markdown tables."""

import argparse
import sys
from pathlib import Path

from tools.benchmark.cases import CASES
from tools.benchmark.models import MEMORY_CAPS_MIB
from tools.benchmark.processes import BenchmarkError
from tools.benchmark.report import print_tables
from tools.benchmark.runner import PROMPTS, Runner, Settings


def format_flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


class ListCases(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        for name, case in CASES.items():
            requirements = (
                f" (needs {', '.join(map(format_flag, case.required_settings))})"
                if case.required_settings
                else ""
            )
            print(f"{name:16}{case.summary}{requirements}")
        parser.exit()


def parse_existing_path(text: str) -> Path:
    """Links are not followed, as a virtual environment's interpreter is one."""
    if not (path := Path(text).absolute()).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return path


def parse_token_count(text: str) -> int:
    if int(text) < 2:
        raise argparse.ArgumentTypeError(
            "decoding is timed from the first token, so give 2 or more"
        )
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    """An option that is not given keeps its default in `Settings`."""
    parser = argparse.ArgumentParser(
        "python -m tools.benchmark", description=__doc__, argument_default=argparse.SUPPRESS
    )
    add = parser.add_argument
    add("cases", nargs="+", choices=CASES, metavar="CASE")
    add(
        "work", type=Path, metavar="WORK", help="a directory for the models, on the disk to measure"
    )
    add("--list", action=ListCases, nargs=0, help="name the cases, and exit")
    add(
        "--limiter",
        type=parse_existing_path,
        help="a program run as `LIMITER --cold PATH [--disk MB_PER_S] MIB COMMAND...`; "
        "by default systemd-run sets the limits",
    )
    add(
        "--preload-experts",
        action="store_true",
        help="in overlap, simulate transfers that take no CPU time, as on an SSD",
    )

    add = parser.add_argument_group("peers").add_argument
    add("--llama-cpp", type=parse_existing_path, metavar="TREE", help="its source, built in build/")
    add(
        "--ik-llama-cpp", type=parse_existing_path, metavar="TREE", help="the same, of ik_llama.cpp"
    )
    add("--big-moe-on-edge", type=parse_existing_path, metavar="PROGRAM", help="its bmoe-cli")
    add("--avx2", action="store_true", help="compile for AVX2; the peers must be built so too")
    add(
        "--baseline",
        type=parse_existing_path,
        metavar="PYTHON",
        help="which has another FlashStream",
    )

    add = parser.add_argument_group("shorter runs").add_argument
    add("--brief", action="store_true", help="fewer tokens in the slowest runs")
    add("--prompts", type=int, choices=range(1, len(PROMPTS) + 1), help="to decode from")
    add("--tokens", type=parse_token_count, help=f"to decode from each (default {Settings.tokens})")
    add("--rounds", type=int, help=f"beside the peers (default {Settings.rounds})")
    add("--line-rates", type=int, nargs="+", metavar="MB_PER_S", help="at which to time pull")
    add(
        "--models",
        nargs="*",
        choices=MEMORY_CAPS_MIB,
        help="for the cases that take each model in turn",
    )
    add("--families", nargs="+", help="some of those in tools.family_shapes")

    add = parser.add_argument_group("inputs of some cases").add_argument
    add(
        "--text",
        type=parse_existing_path,
        help="prose that no model here was trained or calibrated on",
    )
    add("--other-texts", type=parse_existing_path, nargs="+", help="more such texts, of any kind")
    add("--small-opt", type=parse_existing_path, help="what tools.train_small_opt wrote")
    add(
        "--relufied",
        type=parse_existing_path,
        nargs="+",
        help="made from the 135M; the first is timed",
    )
    add("--max-kl", type=float, nargs="+", help="the bounds at which to favour cached experts")
    add("--quants", nargs="+", help="FlashStream's, to score")
    add(
        "--traces",
        type=parse_existing_path,
        nargs="+",
        help='of routing: a line {"layers": [...]} a token',
    )
    add(
        "--ggufs",
        type=parse_existing_path,
        nargs="+",
        help="files to time in place of the real models",
    )
    add("--gguf-types", nargs="+", help="llama.cpp's, to import, time and score")
    return parser


def main() -> None:
    parser = make_parser()
    options = vars(parser.parse_args())
    names, work_directory = options.pop("cases"), options.pop("work")
    if str(work_directory) in CASES:
        parser.error(f"{work_directory} is a case; the last argument must be the WORK directory")
    for name in names:
        if missing := [
            format_flag(setting)
            for setting in CASES[name].required_settings
            if setting not in options
        ]:
            parser.error(f"the case {name} needs {' and '.join(missing)}")

    runner = Runner(Settings(work_directory.absolute(), **options))
    try:
        for name in names:
            print(f"\n## {name}", flush=True)
            print_tables(CASES[name].load()(runner))
    except BenchmarkError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
