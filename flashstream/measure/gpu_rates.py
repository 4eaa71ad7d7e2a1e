"""The rates of a GPU for a forecast, from NVML or else those of a typical laptop."""

from contextlib import suppress
from dataclasses import dataclass, replace

import pynvml

from flashstream.gpu.devices import GpuUnavailableError, list_gpus, open_nvml
from flashstream.kernels.cuda.capabilities import CAPABILITIES
from flashstream.planning.vram_overhead import estimate_driver_bytes
from flashstream.systems.hardware import Gpu

CORES_PER_MULTIPROCESSOR = 128  # since Ampere; Turing has half as many
PCIE_3_LANE_BYTES_PER_S = 0.8e9  # that copies reach. Each generation doubles it.


@dataclass(frozen=True)
class GpuRates:
    gpu: Gpu  # with its budget
    vram_bytes_per_s: float  # the peak
    link_bytes_per_s: float
    source: str  # of these rates, for users

    def scale_for_weights(self, scale: float) -> "GpuRates":
        """Return a GPU that runs a model as this one runs `scale` times its weight bytes."""
        driver_bytes = min(estimate_driver_bytes(self.gpu), self.gpu.vram_bytes)
        vram_bytes = driver_bytes + int((self.gpu.vram_bytes - driver_bytes) / scale)
        gpu = replace(self.gpu, vram_bytes=vram_bytes)
        return GpuRates(
            gpu, self.vram_bytes_per_s / scale, self.link_bytes_per_s / scale, self.source
        )


_LAPTOP_GPU = Gpu("typical laptop GPU", 0, CAPABILITIES, multiprocessor_count=24)
_LAPTOP_RATES = GpuRates(_LAPTOP_GPU, 256e9, 12e9, "as for a typical laptop GPU")


def _query_rates(gpu: Gpu) -> GpuRates:
    with open_nvml():
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        clock_hz = 1e6 * pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_MEM)
        bus_bytes = pynvml.nvmlDeviceGetMemoryBusWidth(handle) / 8
        generation = pynvml.nvmlDeviceGetMaxPcieLinkGeneration(handle)
        lane_count = pynvml.nvmlDeviceGetMaxPcieLinkWidth(handle)
        core_count = pynvml.nvmlDeviceGetNumGpuCores(handle)
    return GpuRates(
        replace(gpu, multiprocessor_count=core_count // CORES_PER_MULTIPROCESSOR),
        vram_bytes_per_s=2 * clock_hz * bus_bytes,  # on both edges of the clock
        link_bytes_per_s=PCIE_3_LANE_BYTES_PER_S * 2 ** (generation - 3) * lane_count,
        source="from its specification",
    )


def estimate_gpu_rates(vram_bytes: int) -> GpuRates:
    """Describe the GPU with the most free VRAM, with a budget of `vram_bytes`. Nothing is run."""
    rates = _LAPTOP_RATES
    with suppress(GpuUnavailableError, pynvml.NVMLError):
        if gpu := max(list_gpus(), key=lambda gpu: gpu.vram_bytes, default=None):
            is_integrated = not gpu.vram_bytes
            gpu = replace(_LAPTOP_GPU, name=gpu.name, uuid=gpu.uuid, is_integrated=is_integrated)
            rates = replace(rates, gpu=gpu)  # in case the query fails
            rates = rates if is_integrated else _query_rates(gpu)
    return replace(rates, gpu=replace(rates.gpu, vram_bytes=vram_bytes))
