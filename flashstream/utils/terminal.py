"""Terminal output. Notes and progress go to standard error, and answers to standard output."""

import os
import re
import sys
import time
from datetime import timedelta
from typing import Any, Self

from flashstream.utils.sizes import MIB, format_size

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
START_TIME = time.perf_counter()
PROGRESS_DELAY_S = 0.3  # a shorter task shows no bar
LOG_INTERVAL_S = 5  # between progress lines if standard error is not a terminal


def escape_control_characters(text: str) -> str:
    """Escape `text`, so that a model's or a file's output cannot send commands to a terminal."""
    return _CONTROL_CHARACTERS.sub(
        lambda match: "" if match[0] == "\r" else repr(match[0])[1:-1], text
    )


def print_note(message: str) -> None:
    print(escape_control_characters(message), file=sys.stderr, flush=True)


def print_report(text: str) -> None:
    print(escape_control_characters(text))


def write_log_line(message: str) -> None:
    """Write unbuffered, so that a thread blocked on a full pipe cannot keep Python from exiting."""
    os.write(2, message.encode("unicode_escape") + b"\n")


def print_output(text: str) -> None:
    print(escape_control_characters(text) if sys.stdout.isatty() else text, end="", flush=True)


def print_dimmed(text: str) -> None:
    """Stream `text` that is not part of the answer to standard error, dimmed on a terminal."""
    if sys.stderr.isatty():
        from rich.console import Console  # handles Windows consoles without ANSI support

        console = Console(stderr=True)
        console.out(escape_control_characters(text), style="dim", end="", highlight=False)
    else:
        print(escape_control_characters(text), end="", file=sys.stderr, flush=True)


class ProgressBar:
    """A `ProgressCallback` that draws a bar on a terminal, and otherwise logs lines."""

    def __init__(self, in_bytes: bool = False) -> None:
        """If `in_bytes`, show the total size and the transfer rate beside the remaining time."""
        self._in_bytes, self._label = in_bytes, ""
        self._baseline = 0.0, 0  # the time and the count when this label started
        self._next_update_time = time.monotonic() + (PROGRESS_DELAY_S if sys.stderr.isatty() else 2)
        self._bar: Any = None

    def _format_rate(self, completed: int, total: int) -> str:
        elapsed_s, delta = time.monotonic() - self._baseline[0], completed - self._baseline[1]
        if not (self._in_bytes and elapsed_s and delta):
            return ""
        remaining = timedelta(seconds=round((total - completed) * elapsed_s / delta))
        return f" of {format_size(total)}, {delta / elapsed_s / MIB:,.1f} MiB/s, {remaining} left"

    def __call__(self, label: str, completed: int, total: int) -> None:
        if label != self._label or completed < self._baseline[1]:
            self._label, self._baseline = label, (time.monotonic(), completed)
        if time.monotonic() < self._next_update_time:
            return
        if not sys.stderr.isatty():
            print_note(f"{label}: {completed / total:.0%}{self._format_rate(completed, total)}")
            self._next_update_time = time.monotonic() + LOG_INTERVAL_S
            return
        if self._bar is None:
            from rich.console import Console
            from rich.progress import Progress, TextColumn

            columns = list(Progress.get_default_columns())
            if self._in_bytes:
                columns[-1] = TextColumn("{task.fields[rate]}")
            console = Console(stderr=True)
            self._bar = Progress(*columns, console=console, transient=True, auto_refresh=False)
            self._task = self._bar.add_task(label, rate="")
            self._bar.start()
        rate = self._format_rate(completed, total).lstrip()
        state = {"completed": completed, "total": total, "rate": rate}
        description = escape_control_characters(label).replace("[", "\\[")
        self._bar.update(self._task, description=description, refresh=True, **state)
        self._next_update_time = time.monotonic() + 0.1

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
