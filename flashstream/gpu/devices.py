"""Find NVIDIA GPUs without loading CUDA, whose memory a run on the CPU could not get back."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pynvml

from flashstream.errors import FlashStreamError
from flashstream.kernels.cuda.capabilities import CAPABILITIES
from flashstream.systems.hardware import Gpu

JETSON_RELEASE_PATH = Path("/etc/nv_tegra_release")


class GpuUnavailableError(FlashStreamError):
    """The GPU cannot be used, for the reason in the message."""


def summarize_error(error: BaseException) -> str:
    """Return one line for `error`, or for its first cause if FlashStream did not raise it."""
    while error.__cause__ and not isinstance(error, FlashStreamError):
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, FlashStreamError):
        return first_line
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")


def _query_gpu(index: int) -> Gpu:
    handle, free_bytes = pynvml.nvmlDeviceGetHandleByIndex(index), 0
    name, uuid = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)
    with suppress(pynvml.NVMLError):  # with unified memory, or in a MIG instance
        free_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).free
    return Gpu(name, free_bytes, CAPABILITIES, uuid, driver=pynvml.nvmlSystemGetDriverVersion())


@contextmanager
def open_nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def list_gpus() -> list[Gpu]:
    """Return every GPU. Its `vram_bytes` is its free VRAM, or 0 if NVML does not report that."""
    try:
        with open_nvml():
            return [_query_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        with suppress(OSError):  # a Jetson may have CUDA and no NVML
            release = JETSON_RELEASE_PATH.read_text(errors="replace")
            return [Gpu("Jetson", 0, CAPABILITIES, driver=release)]
        raise GpuUnavailableError(f"no NVIDIA driver is available ({error})") from None
