"""Run a function of this package in a subprocess.

Fetching and converting import modules that would stay resident and count against the budget.
"""

import os
import pickle
import pkgutil
import subprocess
import sys
from typing import Any

from flashstream.errors import FlashStreamError
from flashstream.utils.subprocesses import describe_abnormal_exit

_INTERRUPTED_STATUS = 130


def run_job(job: str, *arguments: object) -> Any:
    """Call `job`, which is "module:function" in this package."""
    return pkgutil.resolve_name(f"flashstream.library.{job}")(*arguments)


def run_in_subprocess(job: str, *arguments: object) -> Any:
    """Return the result of `run_job`, or raise its exception. Notes go to standard error."""
    command = [sys.executable, "-P", "-X", "utf8", "-m", __name__]
    child = subprocess.run(command, input=pickle.dumps((job, arguments)), stdout=subprocess.PIPE)
    if child.returncode == _INTERRUPTED_STATUS:
        raise KeyboardInterrupt
    if cause := describe_abnormal_exit(child.returncode):
        raise FlashStreamError(f"the conversion was killed by {cause}")
    if child.returncode:
        raise FlashStreamError(f"the conversion failed with status {child.returncode}")
    if isinstance(result := pickle.loads(child.stdout), BaseException):
        raise result
    return result


def main() -> None:
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as result_file:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries may print

        job, arguments = pickle.load(sys.stdin.buffer)
        try:
            result = run_job(job, *arguments)
        except (FlashStreamError, OSError, MemoryError) as error:
            result = error
        pickle.dump(result, result_file)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_STATUS)
