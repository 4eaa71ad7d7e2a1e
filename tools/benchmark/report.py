"""A case yields rows. Neighbouring rows with the same columns make one Markdown table."""

from collections.abc import Iterable, Iterator

import numpy as np

Row = dict[str, object]  # cells by their columns' headings; None is an empty cell
Rows = Iterator[Row]


def _format_cell(value: object) -> str:
    if isinstance(value, float) and abs(value) < 1000:
        return np.format_float_positional(value, 3, fractional=False, trim="-")
    if isinstance(value, float):
        return f"{value:,.0f}"
    return "" if value is None else str(value)


def _print_line(cells: Iterable[object]) -> None:
    print("|", " | ".join(map(_format_cell, cells)), "|", flush=True)


def print_tables(rows: Iterable[Row]) -> None:
    """Print each row as soon as it is measured."""
    headings: list[str] = []
    for row in rows:
        if list(row) != headings:
            headings = list(row)
            print()
            _print_line(headings)
            _print_line(["---"] * len(headings))
        _print_line(row.values())


def make_peer_columns(peer: str, peer_speed: float | None, speed: float) -> Row:
    """Return a peer's speed and the ratio to it, or no columns if `peer_speed` is None."""
    return {} if peer_speed is None else {peer: peer_speed, f"Over {peer}": speed / peer_speed}
