"""Read byte ranges from a weight file."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from flashstream.store.layouts import ceil_div


class StridedRange(NamedTuple):
    """`run_count` runs of `width` bytes, whose offsets are `stride` apart."""

    start: int
    run_count: int
    width: int
    stride: int

    @property
    def span(self) -> range:
        return range(self.start, self.start + (self.run_count - 1) * self.stride + self.width)

    def read_from(self, path: Path, window: range, out: np.ndarray) -> bool:
        """Copy to `out` the bytes that lie in `window`, the part of the file that `path` has.

        Return False if `path` is shorter than `window` implies.
        """
        start, count, width, stride = self
        if width == stride:
            count, width, stride = 1, count * width, count * width
        start_index = max((window.start - start - width) // stride + 1, 0)
        end_index = min(ceil_div(window.stop - start, stride), count)
        target = out.data.cast("B")
        with path.open("rb", buffering=0) as file:
            for index in range(start_index, end_index):
                offset = start + index * stride
                low, high = max(window.start - offset, 0), min(window.stop - offset, width)
                file.seek(offset + low - window.start)
                if file.readinto(target[index * width + low : index * width + high]) != high - low:
                    return False
        return True


class WeightFile:
    """A file whose header is at `path`. So is its data, if `is_complete`."""

    is_complete = True

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def read(self, tensor: range, runs: StridedRange, out: np.ndarray) -> bool:
        """Read `runs`, which lie in the byte range `tensor`, into `out`. Return False at EOF."""
        return runs.read_from(self.path, range(runs.span.stop), out)
