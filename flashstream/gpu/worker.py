"""The subprocess of a check. It calls the function pickled on stdin, and prints a `CheckResult`."""

import json
import math
import pickle
import sys
from collections.abc import Callable
from typing import Any

from flashstream.errors import StoreError
from flashstream.gpu.checks import CheckResult
from flashstream.gpu.devices import summarize_error
from flashstream.gpu.self_test import GpuMismatchError


def query_device() -> dict[str, Any]:
    """Return the `DeviceProperties` of the GPU that CUDA uses."""
    from flashstream.kernels.cuda.runtime.cuda_driver import query_properties

    return query_properties()._asdict()


def call_check(check: Callable[[], Any]) -> CheckResult:
    try:
        return CheckResult(check())
    except GpuMismatchError as error:
        return CheckResult(None, str(error), math.inf)
    except StoreError as error:  # which a repair of the store ends
        return CheckResult(None, str(error), ttl_s=0)
    except Exception as error:
        return CheckResult.from_failure(summarize_error(error))


if __name__ == "__main__":
    print(f"\n{json.dumps(call_check(pickle.load(sys.stdin.buffer)))}")
