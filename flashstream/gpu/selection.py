"""Decide whether to use the GPU, and fall back to the CPU if it fails to start."""

from collections.abc import Callable
from dataclasses import replace

from flashstream.errors import BudgetError, FlashStreamError, StoreError, UnsupportedError
from flashstream.gpu.checks import measure_resident_bytes
from flashstream.gpu.devices import GpuUnavailableError, list_gpus, summarize_error
from flashstream.planning.options import PlanOptions
from flashstream.planning.stored_model import StoredModel
from flashstream.systems.hardware import Gpu, Hardware
from flashstream.utils.sizes import format_size

Notify = Callable[[str], None]

_leaked_bytes = 0  # RAM that failed starts left in this process, as CUDA cannot be unloaded


def find_gpu(model: StoredModel, options: PlanOptions, notify: Notify) -> Gpu | None:
    """Return the GPU on which to run `model`, with its VRAM budget, or None to use the CPU."""
    if options.device == "cpu":
        return None
    gpus = []
    try:
        if not (gpus := list_gpus()):
            raise GpuUnavailableError("the driver lists no GPU")
        from flashstream.gpu.qualification import qualify_gpu

        return qualify_gpu(model, options, gpus, notify)
    except (GpuUnavailableError, UnsupportedError) as error:
        if options.device == "cuda":
            raise FlashStreamError(f"cannot use the GPU: {error}") from None
        if gpus:
            notify(f"Not using the GPU: {error}")
        return None


def start_or_fall_back[Started](
    start: Callable[[Hardware], Started], hardware: Hardware, device: str, notify: Notify
) -> Started:
    """Call `start`, and if the GPU fails and `device` allows it, call it again for the CPU.

    `start` must release what it can on failure. The second call's hardware counts the leaked RAM.
    """
    global _leaked_bytes
    if not hardware.gpu:
        return start(hardware)
    initial_bytes = measure_resident_bytes()
    try:
        return start(hardware)
    except StoreError:
        raise
    except Exception as error:
        reason = summarize_error(error)
        if device == "cuda":
            raise FlashStreamError(f"cannot use the GPU: {reason}") from error
    # Not in the handler, where the traceback still holds the arenas.
    _leaked_bytes += max(measure_resident_bytes() - initial_bytes, 0)
    notify(f"Not using the GPU, which failed to start: {reason}")
    try:
        return start(replace(hardware, gpu=None, loaded_library_bytes=_leaked_bytes))
    except BudgetError as error:
        raise BudgetError(
            f"the GPU failed to start ({reason}), and its libraries keep "
            f"{format_size(_leaked_bytes)} of RAM, which --device cpu would not; so {error}",
            error.minimum,
        ) from None
