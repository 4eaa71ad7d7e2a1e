import os
import sys
from types import SimpleNamespace

import pytest

if sys.platform != "linux":
    pytest.skip("needs Linux's /proc and /sys", allow_module_level=True)

from flashstream.systems import linux, machine


@pytest.fixture
def mock_system(tmp_path, monkeypatch):
    def mock_system(files, allowed_cpus=range(8)):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(linux, "ROOT", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed_cpus))

    return mock_system


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/box/job",
            "sys/fs/cgroup/box/job/memory.max": "max",
            "sys/fs/cgroup/box/memory.max": "9000",
            "sys/fs/cgroup/box/memory.current": "8000",
            "sys/fs/cgroup/box/memory.stat": "anon 1000\nactive_file 3000\ninactive_file 4000",
            "sys/fs/cgroup/box/cpu.max": "50000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "8000",
            "sys/fs/cgroup/memory/memory.stat": "active_file 0\ntotal_active_file 7000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_container_limits_apply_and_page_cache_is_available(mock_system, files):
    mock_system(files)
    assert linux.get_available_memory() == 8000
    assert machine.get_default_thread_count() == 1


@pytest.mark.parametrize(("arc_bytes", "expected"), [(7000, 7500), (400, 1000), (20_000, 9000)])
def test_zfs_cache_is_available_down_to_its_minimum(mock_system, monkeypatch, arc_bytes, expected):
    rows = ["c 4 8000", "c_min 4 500", "c_max 4 9000", f"size 4 {arc_bytes}", "hdr_size 4 11"]
    header = ["9 1 0x01 147 39984 3315212345 98765432100", "name type data"]
    mock_system(
        {
            "proc/spl/kstat/zfs/arcstats": "\n".join(header + rows),
            "proc/self/cgroup": "0::/",
            "sys/fs/cgroup/memory.max": "9000",
        }
    )
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    assert linux.get_available_memory() == expected


def create_cpu_files(name, values):
    return {f"sys/devices/system/cpu/cpu{cpu}/{name}": value for cpu, value in enumerate(values)}


RYZEN = create_cpu_files(
    "topology/thread_siblings_list", [f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)]
)
ALDER_LAKE = {
    "sys/devices/cpu_atom/cpus": "4-11",
    **create_cpu_files(
        "topology/thread_siblings_list", ["0-1", "0-1", "2-3", "2-3", *range(4, 12)]
    ),
}


@pytest.mark.parametrize(
    ("files", "allowed_cpus", "expected"),
    [
        (RYZEN, range(8), (4, 0)),
        (RYZEN, [0, 4, 1, 5], (2, 0)),  # a cpuset of two whole cores
        (RYZEN, [0, 1, 2], (3, 0)),
        (ALDER_LAKE, range(12), (2, 8)),
        (ALDER_LAKE, [0, 1, 4], (1, 1)),
        (ALDER_LAKE, range(4, 8), (4, 0)),  # only E-cores are allowed, so they are the fastest
        (create_cpu_files("cpu_capacity", [414] * 4 + [1024] * 4), range(8), (4, 4)),
        (create_cpu_files("cpu_capacity", [280] * 3 + [855] * 4 + [1024]), range(8), (5, 3)),
        ({}, range(3), (3, 0)),  # a sandbox that hides /sys
    ],
)
def test_thread_count_equals_allowed_performance_cores(mock_system, files, allowed_cpus, expected):
    mock_system(files, allowed_cpus)
    assert linux.count_cores() == expected
    assert machine.get_default_thread_count() == expected[0]
    assert not machine.exceeds_performance_cores(expected[0])
    assert machine.exceeds_performance_cores(expected[0] + 1)


@pytest.mark.parametrize(
    ("architecture", "hwcap", "hwcap2", "expected"),
    [
        ("aarch64", 0x8FB, 0, []),
        ("aarch64", 0x119FFB, 0, ["dotprod"]),
        ("aarch64", 0xECBFFFFB, 0x76181, ["dotprod", "i8mm"]),
        ("x86_64", 0xFFFFFFFF, 0xFFFFFFFF, []),
    ],
)
def test_arm_features_are_read_from_hwcaps(monkeypatch, architecture, hwcap, hwcap2, expected):
    libc = SimpleNamespace(getauxval=lambda entry: {16: hwcap, 26: hwcap2}[entry.value])
    monkeypatch.setattr(linux, "libc", libc)
    monkeypatch.setattr(linux.platform, "machine", lambda: architecture)
    assert linux.list_arm_features() == expected
