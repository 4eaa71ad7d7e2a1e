"""Another platform's Python, with FlashStream and its dependencies, and what runs it here."""

import os
import shutil
import subprocess
import sys
import tomllib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tools import CLONE

DEBIAN_PACKAGES = (
    *("wine", "wine64", "gcc-mingw-w64-x86-64-win32"),
    *("qemu-user-static", "libc6-arm64-cross", "libstdc++6-arm64-cross"),
)

# As QEMU and LLVM name each. With SVE or SME, NumPy's own products are wrong under QEMU 7.
# "i8mm" runs both `smmla` and `sdot`, which multiplies short passes.
ARM_CORES = {
    "plain": ("cortex-a72", "cortex-a72"),
    "sdot": ("neoverse-n1", "neoverse-n1"),
    "i8mm": ("max,sve=off,sme=off,pauth=off", "neoverse-n1"),
}

# Wheels built with Rust need this function, which Wine 8 lacks.
_PROCESS_PRNG = """
int __stdcall SystemFunction036(void *, unsigned long);
__declspec(dllexport) int ProcessPrng(void *bytes, unsigned long long count) {
    return SystemFunction036(bytes, count) & 1;
}
"""
# Wine 8 would abort in these two, and Python does without them.
_WINE_SITECUSTOMIZE = """
import _winapi, sys
del _winapi.CopyFile2
sys.modules["_wmi"] = None
"""


def _run(*command: object, **options: Any) -> None:
    subprocess.run(list(map(str, command)), check=True, **options)


def read_dependencies() -> list[str]:
    return tomllib.loads((CLONE / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]


def install_wheels(tags: Sequence[str], python: str, *arguments: object) -> None:
    """Install wheels for the platform `tags` and the version `python`."""
    options = ["--quiet", "--no-compile", "--only-binary", ":all:", "--python-version", python]
    options += [f"--platform={tag}" for tag in tags]
    _run(sys.executable, "-P", "-m", "pip", "install", *options, *arguments)


def install_debian_packages() -> None:
    """Install any that are missing, which requires root."""
    if subprocess.run(["dpkg", "--status", *DEBIAN_PACKAGES], capture_output=True).returncode:
        options = {"env": os.environ | {"DEBIAN_FRONTEND": "noninteractive"}}
        _run("apt-get", "update", "-qq")
        _run("apt-get", "install", "-qq", "--no-install-recommends", *DEBIAN_PACKAGES, **options)


class Guest(ABC):
    name: str
    python: str  # its version
    conda_platform: str
    wheel_tags: Sequence[str]
    extra_packages: Sequence[
        str
    ] = ()  # that pip would leave out, as it judges markers by this host
    site_packages: str

    def __init__(self, work_directory: Path) -> None:
        self.directory = work_directory / self.name
        self.prefix = self.directory / "python"

    @abstractmethod
    def _configure(self) -> None:
        """Make the guest's Python run on this host."""

    @abstractmethod
    def make_command(self, *arguments: object) -> list[str]:
        """Return the command that runs its Python. Paths in `arguments` come from
        `convert_path`.
        """

    def convert_path(self, path: Path) -> str:
        return str(path)

    def make_environment(self) -> dict[str, str]:
        host_only = ("PYTHON", "NUMBA_", "OPENBLAS_", "FLASHSTREAM_")
        inherited = {
            name: text for name, text in os.environ.items() if not name.startswith(host_only)
        }
        return inherited | {"FLASHSTREAM_CACHE": self.convert_path(self.directory / "cache")}

    def add_packages(self, *arguments: object) -> None:
        target = ["--upgrade", "--target", self.prefix / self.site_packages]
        install_wheels(self.wheel_tags, self.python, *target, *arguments)

    def install(self) -> None:
        """Install the current clone. The interpreter and dependencies are reused from an earlier
        run.
        """
        if not (ready := self.directory / "ready").exists():
            shutil.rmtree(self.directory, ignore_errors=True)
            options = ["--prefix", self.prefix, "--platform", self.conda_platform, "--yes", "-q"]
            command = ["micromamba", "create", *options, "-c", "conda-forge"]
            environment = os.environ | {"CONDA_OVERRIDE_GLIBC": "2.36"}
            _run(*command, f"python={self.python}", env=environment)
            self.add_packages(*read_dependencies(), *self.extra_packages)
            self._configure()
            ready.touch()
        self.add_packages("--no-deps", "--ignore-requires-python", CLONE)


class Wine(Guest):
    name, conda_platform, wheel_tags = "wine", "win-64", ("win_amd64",)
    python = "3.14"  # until conda-forge's 3.15 for Windows can be had wherever CI runs
    extra_packages, site_packages = ("colorama",), "Lib/site-packages"

    def _configure(self) -> None:
        compiler = ["x86_64-w64-mingw32-gcc", "-shared", "-x", "c", "-", "-ladvapi32"]
        _run(*compiler, "-o", self.prefix / "bcryptprimitives.dll", input=_PROCESS_PRNG, text=True)
        (self.prefix / self.site_packages / "sitecustomize.py").write_text(_WINE_SITECUSTOMIZE)
        _run("wine", "winecfg", "-v", "win10", env=self.make_environment(), capture_output=True)

    def make_command(self, *arguments: object) -> list[str]:
        return ["wine", str(self.prefix / "python.exe"), *map(str, arguments)]

    def convert_path(self, path: Path) -> str:
        return "Z:" + str(path).replace("/", "\\")

    def make_environment(self) -> dict[str, str]:
        return super().make_environment() | {
            "LC_ALL": "C.UTF-8",  # by which Wine decodes arguments and names of files
            "PYTHONUTF8": "1",  # which is Python 3.15's default
            "WINEPREFIX": str(self.directory / "prefix"),
            "WINEDEBUG": "-all",
            "HF_HUB_DISABLE_SYMLINKS": "1",  # Wine 8 only pretends to make them
            "KMP_AFFINITY": "disabled",  # torch's OpenMP would call what Wine 8 lacks
            # NumPy needs Microsoft's C runtime, which is beside Python.
            "WINEDLLOVERRIDES": "mscoree=;mshtml=;ucrtbase=n,b;winedbg.exe=d",
        }


class Qemu(Guest):
    name, conda_platform = "qemu", "linux-aarch64"
    wheel_tags = ("manylinux_2_28_aarch64", "manylinux2014_aarch64")
    python, site_packages = "3.15", "lib/python3.15/site-packages"

    @property
    def _launcher(self) -> Path:
        return self.prefix / "bin/emulated-python"

    def _configure(self) -> None:
        """Set sys.executable to the launcher, so that subprocesses are emulated too."""
        line = 'exec qemu-aarch64-static -0 "$0" "${0%/*}/python" "$@"'
        self._launcher.write_text(f"#!/bin/sh\n{line}\n")
        self._launcher.chmod(0o755)

    def make_command(self, *arguments: object) -> list[str]:
        return [str(self._launcher), *map(str, arguments)]

    def make_environment(self) -> dict[str, str]:
        """LLVM would read the host's /proc/cpuinfo, so it is told the core's name."""
        emulated, name = ARM_CORES[os.environ.get("ARM_CORE", "i8mm")]
        return super().make_environment() | {
            "QEMU_CPU": emulated,
            "QEMU_LD_PREFIX": "/usr/aarch64-linux-gnu",
            "NUMBA_CPU_NAME": name,
        }


GUESTS = {guest.name: guest for guest in (Wine, Qemu)}
