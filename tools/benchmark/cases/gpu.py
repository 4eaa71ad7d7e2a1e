"""Everything that needs an NVIDIA GPU: the driver's costs, the tests, and the speed targets."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from flashstream.errors import FlashStreamError
from tools import CLONE
from tools.benchmark.cases.gpu_driver import benchmark_driver
from tools.benchmark.cases.gpu_speed import benchmark_speed
from tools.benchmark.gather_ffn import measure_gather_ffn
from tools.benchmark.processes import BenchmarkError
from tools.benchmark.report import Rows
from tools.benchmark.runner import Runner


def _run_tests() -> int:
    paths = CLONE / "tests/conformance", CLONE / "tests/gpu"
    options = "-q", "-n", "logical", "-m", "not simulated"
    return subprocess.run([sys.executable, "-P", "-m", "pytest", *options, *paths]).returncode


def benchmark_gpu(runner: Runner) -> Rows:
    start_time = time.monotonic()
    try:
        yield from benchmark_driver(runner)
    except FlashStreamError as error:
        raise BenchmarkError(f"no GPU can be used: {error}") from error
    with ThreadPoolExecutor() as pool:  # the tests time nothing, so the model is written meanwhile
        store = pool.submit(runner.models.get_synthetic_store, "30b")
        test_status = _run_tests()
        store.result()
    yield measure_gather_ffn()
    yield from benchmark_speed(runner)
    yield {"Seconds in all": time.monotonic() - start_time}
    if test_status:
        raise BenchmarkError("the GPU tests failed")
