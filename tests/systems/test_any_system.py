import subprocess
import sys

import psutil
import pytest

from flashstream.systems import machine, system
from flashstream.utils.paths import to_extended_path
from flashstream.utils.sizes import MIB
from flashstream.utils.subprocesses import describe_abnormal_exit

PEAK_SCRIPT = """
from flashstream.systems import machine
before, buffer = machine.get_peak_memory(), b"x" * (200 << 20)
del buffer
print(machine.get_peak_memory() - before)
"""


def test_default_budget_and_threads_fit_the_machine():
    assert 0 < machine.get_default_budget() < psutil.virtual_memory().total
    assert (
        1 <= machine.get_default_thread_count() <= sum(system.count_cores()) <= psutil.cpu_count()
    )


def test_peak_memory_includes_freed_memory():
    growth_bytes = int(subprocess.check_output([sys.executable, "-P", "-c", PEAK_SCRIPT]))
    assert 190 * MIB < growth_bytes < 220 * MIB


@pytest.mark.parametrize(
    ("plain", "expected"),
    [
        (r"C:\models\smol", r"\\?\C:\models\smol"),
        (r"\\nas\share\smol", r"\\?\UNC\nas\share\smol"),
        (r"\\?\C:\smol", r"\\?\C:\smol"),
    ],
)
def test_windows_path_is_converted_to_extended_form(plain, expected):
    assert to_extended_path(plain) == expected


def test_abnormal_exit_is_distinguished_from_exit_code():
    causes = [describe_abnormal_exit(status) for status in (0, 1, 130, -9, 0xC0000005)]
    assert causes == [None, None, None, "signal 9", "Windows error 0xc0000005"]
