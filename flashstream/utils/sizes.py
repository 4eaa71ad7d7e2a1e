"""Parse and format sizes in binary units."""

import math
import re

from flashstream.errors import FlashStreamError

MIB = 1 << 20


def parse_size(size: str | int) -> int:
    if isinstance(size, int):
        return size
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d*)?)\s*(?:([KMGT])i?)?B?\s*", size, re.IGNORECASE)
    if not match:
        raise FlashStreamError(f"{size!r} is not a size; write it like 700M or 1.5G")
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


def format_size(size: float) -> str:
    if size < MIB:
        return f"{size:,.0f} bytes"
    return f"{size / MIB:,.0f} MiB" if size < 10 << 30 else f"{size / (1 << 30):,.1f} GiB"


def format_sizes(*sizes: float) -> list[str]:
    """Format `sizes` in one unit, for comparison: GiB, or MiB if the first is under 1 GiB."""
    if sizes[0] < 1 << 30:
        return [f"{math.ceil(size / MIB):,} MiB" for size in sizes]
    return [f"{size / (1 << 30):,.1f} GiB" for size in sizes]
