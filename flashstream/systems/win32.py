"""ctypes bindings for the Windows API."""

import ctypes
from collections.abc import Callable
from typing import Any

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def bind_kernel32(name: str, result_type: Any, *parameter_types: Any) -> Callable[..., Any]:
    """Bind `name` with explicit types, or ctypes would truncate pointers to 32 bits."""
    function = _kernel32[name]
    function.restype, function.argtypes = result_type, parameter_types
    return function


def check_result[Result](result: Result) -> Result:
    """Return `result`, or raise the last Windows error if it is 0."""
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result
