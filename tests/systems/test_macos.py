"""Test against a mock of macOS's C library, with the layouts and constants of XNU's headers."""

import ctypes
import mmap
import os
import sys
from types import SimpleNamespace

import pytest

if sys.platform == "win32":
    pytest.skip("needs a POSIX system", allow_module_level=True)

import fcntl

from flashstream.checkpoint.convert import convert
from flashstream.store.uncached.posix import MacFile
from flashstream.systems import macos
from flashstream.utils import files

F_RDAHEAD, F_NOCACHE, F_FULLFSYNC = 45, 48, 51


@pytest.fixture
def sysctls(monkeypatch):
    values = {}

    def sysctlbyname(name, value, size, new, new_size):
        result = values[name.decode()]
        data = result.to_bytes(4, "little") if isinstance(result, int) else f"{result}\0".encode()
        value[: len(data)], size.contents.value = data, len(data)
        return 0

    monkeypatch.setattr(macos, "libc", SimpleNamespace(sysctlbyname=sysctlbyname))
    return values


@pytest.fixture
def fcntl_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, *arguments: calls.append(arguments))
    return calls


@pytest.mark.parametrize(
    ("levels", "expected"),
    [({"Performance": 8, "Efficiency": 2}, (8, 2)), ({"Super": 6, "Performance": 12}, (18, 0))],
)
def test_only_efficiency_cores_are_excluded(sysctls, levels, expected):
    sysctls |= {"hw.nperflevels": len(levels), "hw.physicalcpu": sum(levels.values())}
    for level, (name, count) in enumerate(levels.items()):
        sysctls |= {f"hw.perflevel{level}.name": name, f"hw.perflevel{level}.physicalcpu": count}
    assert macos.count_cores() == expected


def test_cached_files_are_available_in_pages_of_16_kib(sysctls, monkeypatch):
    monkeypatch.setattr(mmap, "PAGESIZE", 16384)
    counts = {"free": 1000, "pageable_external": 200_000, "purgeable": 30}
    sysctls |= {f"vm.page_{kind}_count": count for kind, count in counts.items()}
    assert macos.get_available_memory() == 201_030 * 16384


def test_peak_memory_is_lifetime_footprint(monkeypatch):
    def proc_pid_rusage(pid, flavor, usage):
        assert (pid, flavor, ctypes.sizeof(usage)) == (os.getpid(), 4, 296)
        ctypes.c_uint64.from_buffer(usage, 16 + 28 * 8).value = 5 << 30  # the 29th after a UUID
        return 0

    monkeypatch.setattr(macos, "libc", SimpleNamespace(proc_pid_rusage=proc_pid_rusage))
    assert macos.get_peak_memory() == 5 << 30


def test_uncached_file_disables_cache_and_readahead(tmp_path, fcntl_calls):
    (tmp_path / "shard").touch()
    MacFile(tmp_path / "shard").close()
    assert fcntl_calls == [(F_NOCACHE, 1), (F_RDAHEAD, 0)]


def test_commit_flushes_drive_cache(tmp_path, fcntl_calls, monkeypatch, checkpoint):
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="darwin"))
    files.write_durably(tmp_path / "zarr.json", b"{}")
    assert fcntl_calls == [(F_FULLFSYNC,)] * 2  # the file, and then its name
    convert(str(checkpoint()), tmp_path / "store")
    assert 4 <= len(fcntl_calls) < 10  # and none for each table
