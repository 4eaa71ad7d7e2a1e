"""`chat` in a pseudo-terminal."""

import os
import re
import select
import subprocess
import sys

import pytest

termios = pytest.importorskip("termios")

# The answer is numbered words, and the terminal becomes the child's controlling terminal.
CHAT_SCRIPT = """if True:
    import itertools, os, time
    os.login_tty(0)
    from flashstream.cli.app import main
    from flashstream.text.codec import IncrementalDetokenizer as Detokenizer

    numbers = itertools.count()
    Detokenizer.add_token = lambda self, token: time.sleep(0.02) or f"word{next(numbers)} "
    main()
"""


READ_TIMEOUT_S = 120
PROMPT_START = b"\x1b[?2004h"  # the line editor enables bracketed paste


def read_until(terminal, expected):
    """Read one byte at a time, so that whatever follows `expected` is left for the next call."""
    output = b""
    while not output.endswith(expected):
        assert select.select([terminal], [], [], READ_TIMEOUT_S)[0], f"stalled after {output!r}"
        output += os.read(terminal, 1)
    return output


def test_ctrl_c_is_not_echoed_and_the_answer_is_marked(store):
    terminal, child_terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 40))
    environment = {**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    command = [sys.executable, "-c", CHAT_SCRIPT, "chat", store()]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), child_terminal)
    child = subprocess.Popen(command, env=environment, **streams)
    os.close(child_terminal)
    try:
        read_until(terminal, PROMPT_START)
        os.write(terminal, b"Hello\r")
        read_until(terminal, b"word8")  # on the second line
        os.write(terminal, b"\x03")
        output = read_until(terminal, b"tok/s")
        # An echo would wrap the padded line, so that the redraw starts one row too low.
        assert b"^C" not in output
        assert re.search(rb"word8.*The answer was interrupted here", output, re.DOTALL)
        read_until(terminal, PROMPT_START)
        os.write(terminal, b"/bye\r")
        assert child.wait(READ_TIMEOUT_S) == 0
        assert termios.tcgetattr(terminal)[3] & termios.ECHO
    finally:
        child.kill()
        os.close(terminal)
