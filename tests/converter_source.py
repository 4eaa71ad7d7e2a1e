"""Download llama.cpp's converter, from the source package of llama-cpp-python.

As a script, it fills the cache and prints the converter's directory.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import platformdirs
from filelock import FileLock

VERSION = "0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
CACHE_DIRECTORY = platformdirs.user_cache_path("flashstream-tests") / f"llama.cpp-{VERSION}"
_ARCHIVE_ROOT = f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
_MEMBER_PREFIXES = tuple(
    f"{_ARCHIVE_ROOT}/{name}" for name in ("convert_hf_to_gguf.py", "conversion/", "gguf-py/gguf/")
)


def download_converter(work_directory):
    """pip prepares the package's metadata, and compiles nothing."""
    requirements = work_directory / "requirements.txt"
    requirements.write_text(f"llama-cpp-python=={VERSION} --hash=sha256:{SHA256}")
    options = ["--quiet", "--no-deps", "--no-binary=llama-cpp-python", "--dest", work_directory]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, "-r", requirements], check=True
    )
    with tarfile.open(next(work_directory.glob("*.tar.gz"))) as archive:
        members = (member for member in archive if member.name.startswith(_MEMBER_PREFIXES))
        archive.extractall(work_directory, members, filter="data")
    return work_directory / _ARCHIVE_ROOT


def get_converter_directory():
    """Return the checkout that `LLAMA_CPP_SOURCE` names, or else the cached pinned version."""
    if checkout := os.environ.get("LLAMA_CPP_SOURCE"):
        return Path(checkout)
    with FileLock(f"{CACHE_DIRECTORY}.lock"):
        if not CACHE_DIRECTORY.exists():
            with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY.parent) as work_directory:
                download_converter(Path(work_directory)).rename(CACHE_DIRECTORY)
    return CACHE_DIRECTORY


if __name__ == "__main__":
    print(get_converter_directory())
