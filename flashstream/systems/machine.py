"""Cache paths, and default budget and thread count for this machine or container."""

import gc
import math
import os
from pathlib import Path

import platformdirs

from flashstream.systems import system
from flashstream.utils.paths import expand_user_path


def get_cache_directory() -> Path:
    override = os.environ.get("FLASHSTREAM_CACHE")
    return expand_user_path(override or platformdirs.user_cache_dir("flashstream"))


def get_usage_directory() -> Path:
    return get_cache_directory() / "usage"


def get_stores_directory() -> Path:
    """Return the directory of the model library."""
    return get_cache_directory() / "stores"


def get_downloads_directory() -> Path:
    """Return the directory of incomplete pulls."""
    return get_cache_directory() / "downloads"


def get_kernel_directory() -> Path:
    return expand_user_path(os.environ.get("NUMBA_CACHE_DIR") or get_cache_directory()) / "kernels"


def get_default_budget() -> int:
    """Return 90% of the memory that is available without swapping."""
    return system.get_available_memory() * 9 // 10


def get_default_thread_count() -> int:
    """Return the number of performance cores, capped by the container's CPU quota."""
    return math.ceil(min(system.count_cores().performance, system.get_cpu_quota()))


def exceeds_performance_cores(thread_count: int) -> bool:
    """Return whether some of `thread_count` threads must use an efficiency core or share a core."""
    return thread_count > system.count_cores().performance


def release_free_heap() -> None:
    system.release_free_heap()


def release_startup_memory() -> None:
    """Return to the system what only loading needed: freed heap, and LLVM's code pages."""
    gc.collect()
    system.release_free_heap()
    system.release_llvm_pages()


def get_peak_memory() -> int:
    """Return this process's peak memory, in bytes."""
    return system.get_peak_memory()
