"""Rendering a streamed answer as Markdown."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown

from flashstream.cli.markdown_parser import PARSER
from flashstream.utils.terminal import escape_control_characters

REDRAW_INTERVAL_S = 0.1


def _parse_markdown(text: str) -> Markdown:
    markdown = Markdown("", hyperlinks=False, code_theme="ansi_dark")
    markdown.parsed = PARSER.parse(text)
    return markdown


@contextmanager
def disable_echo() -> Iterator[None]:
    """An echoed key, such as ^C, would move the cursor, and a redraw would then repeat a line."""
    with ExitStack() as cleanup:
        if sys.platform != "win32":  # whose console echoes only during a read
            import termios

            with suppress(OSError):  # standard output is not our controlling terminal
                if os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp():  # not a background job
                    original, modified = (termios.tcgetattr(sys.stdout) for _ in range(2))
                    modified[3] &= ~termios.ECHO  # the local modes
                    cleanup.callback(termios.tcsetattr, sys.stdout, termios.TCSANOW, original)
                    termios.tcsetattr(sys.stdout, termios.TCSANOW, modified)
        yield


class MarkdownStream:
    """Prints each finished block once, and redraws only the last."""

    def __init__(self, console: Console | None = None) -> None:
        self._live = Live(console=console, auto_refresh=False, transient=True)
        self._text, self._next_redraw_time = "", 0.0

    def __call__(self, text_delta: str) -> None:
        self._text += escape_control_characters(text_delta)
        if time.monotonic() < self._next_redraw_time:
            return
        self._live.start()
        tokens = PARSER.parse(self._text)
        block_starts = [token.map[0] for token in tokens if not token.level and token.map]
        lines = self._text.split("\n")
        # A line that is still being written may yet turn out to continue the block before it.
        if starts := [start for start in block_starts[1:] if start < len(lines) - 1]:
            self._text = "\n".join(lines[starts[-1] :])
            self._live.update("")
            self._live.console.print(_parse_markdown("\n".join(lines[: starts[-1]])), "")
        self._live.update(_parse_markdown(self._text), refresh=True)
        self._next_redraw_time = time.monotonic() + REDRAW_INTERVAL_S

    def close(self) -> None:
        self._live.update("")
        self._live.stop()
        self._live.console.print(_parse_markdown(self._text))
