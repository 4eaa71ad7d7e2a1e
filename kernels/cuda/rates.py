"""Measured rates of the PCIe link and the CPU, which decide where weights in RAM are computed."""

import math
import time
from dataclasses import dataclass

from flashstream.kernels.cuda.runtime.stream import Stream

MEMORY_BOUND_ROWS = 4  # up to about this many, the CPU's time is that of reading the weights
SMOOTHING = 1 / 8  # the weight of a new sample in a moving average
MAX_SAMPLE_RATIO = 4  # to the current estimate, so that a descheduled thread changes it little
SPLIT_OVERHEAD_S = 1.5e-4  # of the host's work for a second side
MIN_CPU_FRACTION = 0.1  # for many rows; a smaller one is not worth downloading them
_LINK_SAMPLE_BYTES, _LATENCY_SAMPLE_BYTES, _LATENCY_SAMPLE_COUNT = 8 << 20, 512, 16


@dataclass
class OffloadRates:
    """The defaults are those of a laptop, until `measure_link` and `add_cpu_sample` run."""

    upload_bytes_per_s: float = 12e9
    copy_latency_s: float = 5e-6  # added by each copy
    cpu_bytes_per_s: float = 25e9  # for few rows
    cpu_row_s_per_byte: float = 1 / (MEMORY_BOUND_ROWS * 25e9)  # for each of many rows
    cpu_latency_s: float = 5e-5  # to download the input, start the threads and merge their result
    forced_cpu_fraction: float | None = None  # overrides the rates: 0 uploads all, and 1 nothing

    def estimate_upload_s(self, nbytes: float, copy_count: int = 1) -> float:
        return nbytes / self.upload_bytes_per_s + copy_count * self.copy_latency_s

    def estimate_cpu_s(self, nbytes: float, row_count: float = 1) -> float:
        """Return the time to multiply `row_count` rows by weights, without `cpu_latency_s`."""
        return nbytes * max(1 / self.cpu_bytes_per_s, row_count * self.cpu_row_s_per_byte)

    def add_cpu_sample(self, nbytes: float, row_count: float, elapsed_s: float) -> None:
        """Update the rate that limited a product of `row_count` rows with `nbytes` of weights."""
        ratio = elapsed_s / self.estimate_cpu_s(nbytes, row_count)
        factor = 1 + SMOOTHING * (min(ratio, MAX_SAMPLE_RATIO) - 1)
        if row_count > MEMORY_BOUND_ROWS:
            self.cpu_row_s_per_byte *= factor
        else:
            self.cpu_bytes_per_s /= factor
            max_row_s = 1 / (row_count * self.cpu_bytes_per_s)
            self.cpu_row_s_per_byte = min(self.cpu_row_s_per_byte, max_row_s)

    def compute_cpu_fraction(self, nbytes: int, row_count: int) -> float:
        """Return the CPU's fraction of `nbytes`, such that it ends with the upload of the rest."""
        if self.forced_cpu_fraction is not None:
            return self.forced_cpu_fraction
        upload_s, cpu_s = self.estimate_upload_s(nbytes), self.estimate_cpu_s(nbytes, row_count)
        fraction = max(upload_s - self.cpu_latency_s, 0) / (upload_s + cpu_s)
        if row_count > MEMORY_BOUND_ROWS and fraction < MIN_CPU_FRACTION:
            return 0
        split_s, cpu_s = (1 - fraction) * upload_s + SPLIT_OVERHEAD_S, cpu_s + self.cpu_latency_s
        return fraction if split_s < min(upload_s, cpu_s) else float(cpu_s < upload_s)

    def measure_link(self, stream: Stream, target: range, source: range) -> None:
        """Time copies from the pinned RAM `source` to the unused VRAM `target`."""

        def measure_copy_s(nbytes: int, count: int) -> float:
            min_s = math.inf
            for _ in range(3):
                stream.synchronize()
                start_s = time.perf_counter()
                for _ in range(count):
                    stream.copy(target.start, source.start, nbytes)
                stream.synchronize()
                min_s = min(min_s, time.perf_counter() - start_s)
            return min_s / count

        if (nbytes := min(len(target), len(source), _LINK_SAMPLE_BYTES)) >= _LATENCY_SAMPLE_BYTES:
            self.copy_latency_s = measure_copy_s(_LATENCY_SAMPLE_BYTES, _LATENCY_SAMPLE_COUNT)
            self.upload_bytes_per_s = nbytes / measure_copy_s(nbytes, 2)
