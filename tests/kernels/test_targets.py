import platform
import re
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import matmul_checks
import numpy as np
import pytest
import tiny

import flashstream
from flashstream.kernels.cpu.codegen import targets
from flashstream.kernels.cpu.runtime.library import BASE_UNITS, compute_fingerprint
from flashstream.systems.machine import get_kernel_directory

pytestmark = pytest.mark.slow

SCRIPT = """
import sys, numpy, flashstream
numpy.save(sys.argv[1], [flashstream.load(s).logits(range(2, 42)) for s in sys.argv[2:]])
"""
AVX2 = "+avx2,+fma,+f16c"
AVX512 = "+avx512f,+avx512bw"


def select_cpu_features(monkeypatch, features):
    """Compile for `features`. Their kernels have their own fingerprint in the common cache."""
    if not all(llvm.get_host_cpu_features().get(name[1:]) for name in features.split(",")):
        pytest.skip(f"this CPU lacks {features}")
    monkeypatch.setenv("NUMBA_CPU_NAME", "sandybridge")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", features)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
@pytest.mark.parametrize(
    ("features", "encodings"),
    [
        # One encoding for each dot product and each unpacking path.
        (AVX2, ["q8", "Q5_0", "Q4_K", "Q6_K", "IQ2_XS", "IQ3_S"]),
        (AVX2 + ",+avxvnni", ["q8", "Q4_1"]),
        (f"{AVX2},{AVX512}", ["q8", "Q4_K", "Q6_K", "IQ2_XS"]),
        ("+avx,+f16c,+fma", ["q4z"]),
    ],
)
def test_matmul_is_correct_on_other_targets(monkeypatch, features, encodings):
    select_cpu_features(monkeypatch, features)
    subprocess.run([sys.executable, matmul_checks.__file__, *encodings], check=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
def test_avx2_logits_match_the_native_target(store, tmp_path, monkeypatch):
    stores = [store("llama-wide", "q8"), store("granitemoe", "none")]
    expected = [flashstream.load(path).logits(range(2, 42)) for path in stores]
    native_fingerprint = compute_fingerprint("cpu")
    select_cpu_features(monkeypatch, AVX2)
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "logits.npy", *stores], check=True)
    assert compute_fingerprint("cpu") != native_fingerprint
    assert (get_kernel_directory() / compute_fingerprint("cpu") / "kv16.o").exists()
    actual = np.load(tmp_path / "logits.npy")
    for reference, logits, max_kl in zip(expected, actual, (1e-3, 1e-6), strict=True):
        assert tiny.compute_mean_kl(reference, logits) < max_kl


@pytest.mark.skipif(not llvm.get_process_triple().startswith("x86_64"), reason="x86 features")
def test_unsupported_cpu_is_rejected_with_its_name(store, monkeypatch):
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "ivybridge")
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: {"avx": True, "f16c": True})
    with pytest.raises(flashstream.FlashStreamError, match=r"this CPU \(ivybridge\) lacks FMA\."):
        flashstream.load(store())


@pytest.mark.parametrize(
    ("cpu", "features", "expected"),
    [
        ("cortex-a72", "+neon", targets.Neon),
        ("cortex-a72", "+neon,+crc", targets.NeonCrc),
        ("neoverse-n1", "+neon,+crc,+dotprod", targets.NeonDot),
        ("neoverse-v2", "+neon,+crc,+dotprod,+i8mm", targets.NeonI8mm),
        ("neoverse-v2", "+neon,+crc,+dotprod", targets.NeonDot),  # the system hides i8mm
        ("apple-m4", ",+dotprod", targets.NeonDot),  # LLVM's name for an M1 that it cannot identify
        ("apple-m2", "+neon,+crc,+dotprod,+i8mm", targets.NeonDot),
        ("oryon-1", "+neon,+crc,+dotprod,+i8mm", targets.NeonDot),
    ],
)
def test_arm_target_needs_the_feature_and_a_core_where_it_is_faster(cpu, features, expected):
    assert type(targets.choose_target("aarch64-unknown-linux-gnu", cpu, features)) is expected


@pytest.mark.parametrize(
    ("triple", "features", "instructions"),
    [
        ("aarch64-unknown-linux-gnu", "+neon,+dotprod", ["sdot", ".4b[3]", "tbl"]),
        ("aarch64-unknown-linux-gnu", "+neon,+dotprod,+i8mm", ["smmla", "sdot"]),
        (
            "arm64-apple-darwin",
            "+dotprod",
            ["sdot", "crc32cx", "CNTVCT_EL0", "isb", "_flashstream_run_worker"],
        ),
        ("aarch64-unknown-linux-gnu", "+neon", ["smull", "tbl"]),
        ("x86_64-unknown-linux-gnu", AVX2, ["vpmaddubsw", "vpshufb"]),
        ("x86_64-unknown-linux-gnu", AVX2 + ",+avxvnni", ["{vex}\tvpdpbusd"]),
        ("x86_64-unknown-linux-gnu", AVX512, ["vpmaddubsw\t%zmm"]),
        ("x86_64-unknown-linux-gnu", AVX512 + ",+avx512vnni", ["vpdpbusd", "zmm"]),
    ],
)
def test_each_target_compiles_to_its_own_instructions(triple, features, instructions):
    units = ["rows_q4", "columns_q4", *["kv8", *BASE_UNITS] * ("apple" in triple)]
    command = [sys.executable, Path(__file__).with_name("cross_compile.py"), triple, features]
    assembly = subprocess.check_output([*command, *units], text=True)
    assert all(instruction in assembly for instruction in instructions)
    assert ("smmla" in assembly) == ("i8mm" in features)
    if "apple" in triple:  # where a direct branch to another library cannot be loaded
        branches = set(re.findall(r"\tbl?\t(_\S+)", assembly))
        assert branches <= set(re.findall(r"^(_\S+):", assembly, re.MULTILINE))
