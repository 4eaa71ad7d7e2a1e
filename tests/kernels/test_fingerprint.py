from pathlib import Path

import pytest

from flashstream import kernels
from flashstream.kernels.cpu.runtime.library import compute_fingerprint
from flashstream.store import bitfields, buffers, dequantize, descriptors, encodings, layouts
from flashstream.systems import system
from flashstream.utils import activations

ROOT = Path(kernels.__file__).parent


def is_fingerprinted(source, backend="cpu"):
    """Return whether appending a byte to the file `source` changes the fingerprint."""
    original, read_bytes = compute_fingerprint(backend), Path.read_bytes
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "read_bytes", lambda p: read_bytes(p) + b"#" * p.samefile(source))
        return compute_fingerprint(backend) != original


def test_fingerprint_covers_external_modules_that_are_compiled_in():
    modules = [activations, bitfields, buffers, dequantize, descriptors, encodings, layouts]
    assert [module for module in modules if not is_fingerprinted(module.__file__)] == []


def test_fingerprint_covers_the_top_level_and_every_subpackage():
    sources = [*ROOT.glob("*.py"), *ROOT.glob("cpu/**/*.py")]
    subpackages = {"runtime", "codegen", "matmul", "attention", "moe"}
    assert subpackages <= {source.parent.name for source in sources}
    assert [source for source in sources if not is_fingerprinted(source)] == []


def test_fingerprint_ignores_other_backends():
    assert is_fingerprinted(ROOT / "cuda/matmul/unpacking.py", "cuda")
    assert not is_fingerprinted(ROOT / "cuda/matmul/unpacking.py", "cpu")


def test_fingerprint_covers_the_arm_features_that_llvm_does_not_detect(monkeypatch):
    monkeypatch.setattr(system, "list_arm_features", lambda: ["dotprod"])
    without_i8mm = compute_fingerprint("cpu")
    monkeypatch.setattr(system, "list_arm_features", lambda: ["dotprod", "i8mm"])
    assert compute_fingerprint("cpu") != without_i8mm
