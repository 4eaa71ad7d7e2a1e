"""Interpret a child process's exit status."""

_MIN_WINDOWS_ERROR_STATUS = 0xC000_0000  # the status codes of crashes, and of Ctrl-C, start here


def describe_abnormal_exit(status: int) -> str | None:
    """Name the signal or the crash in `status`. Return None if the process exited normally."""
    if status < 0:
        return f"signal {-status}"
    return f"Windows error {status:#x}" if status >= _MIN_WINDOWS_ERROR_STATUS else None
