"""Text that is piped in, which must be UTF-8."""

import io
import re
import sys
from collections.abc import Iterator
from itertools import count

from flashstream.errors import ContextError, FlashStreamError
from flashstream.utils.files import MAX_TEXT_BYTES

UNDECODABLE_BYTE = re.compile("[\udc80-\udcff]")  # as surrogateescape decodes it
_BYTE_ORDER_MARKS = ("\udcff\udcfe", "\udcfe\udcff")  # UTF-16's, read as UTF-8


def _read_validated_lines(max_length: int) -> Iterator[tuple[int, str]]:
    """Yield each line with its number, truncated to `max_length` + 1 characters."""
    # With newline=None, a line may end in LF, CR LF or CR.
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # type: ignore[union-attr]
    for line_number in count(1):
        if not (line := sys.stdin.readline(max_length + 1)):
            return
        if "\0" in line or line.startswith(_BYTE_ORDER_MARKS):
            raise FlashStreamError("the piped input looks like UTF-16 or UTF-32; send it as UTF-8")
        if match := UNDECODABLE_BYTE.search(line):
            location = f"line {line_number}, character {match.start() + 1}"
            raise FlashStreamError(f"the piped input is not UTF-8 at {location}; send it as UTF-8")
        yield line_number, line


def read_lines(context: int) -> Iterator[str]:
    max_length = (128 << 10) + 16 * context
    for line_number, line in _read_validated_lines(max_length):
        if len(line) > max_length:
            raise ContextError(
                f"line {line_number} has more than {max_length:,} characters, "
                f"and the context holds {context:,} tokens"
            )
        yield line.removesuffix("\n")


def read_text() -> str:
    text = io.StringIO()
    for _, line in _read_validated_lines(MAX_TEXT_BYTES):
        text.write(line)
        if text.tell() > MAX_TEXT_BYTES:
            raise ContextError(
                f"the piped input is over the limit of {MAX_TEXT_BYTES:,} characters"
            )
    return text.getvalue()
