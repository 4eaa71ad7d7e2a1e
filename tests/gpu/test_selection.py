"""Choosing the device. Unless a test says otherwise, the checks' subprocesses are mocked."""

import math
import re
import shutil
import sys
import time
import weakref
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import psutil
import pynvml
import pytest
import tiny
from gpu_drivers import HAS_GPU
from simulated_gpu import SimulatedDriver

import flashstream
from flashstream.gpu import checks, devices, qualification, selection, worker
from flashstream.gpu.checks import CheckResult
from flashstream.gpu.self_test import GpuMismatchError
from flashstream.kernels.cpu import device as cpu_device
from flashstream.kernels.cuda.capabilities import CAPABILITIES
from flashstream.kernels.cuda.runtime.driver import DeviceProperties
from flashstream.planning.options import PlanOptions
from flashstream.planning.stored_model import StoredModel
from flashstream.store.roles import TableKey, TableRole
from flashstream.systems.hardware import Gpu
from flashstream.utils.sizes import MIB

GPU = Gpu("Test GPU", 8192 * MIB, CAPABILITIES, "GPU-1234", "580.1", multiprocessor_count=20)
PROPERTIES = DeviceProperties(86, 20, 99 << 10, name="Test GPU", uuid="1234")
QUERY, SELF_TEST, TRIAL = "query_device", "compare_with_cpu", "measure_speedup"
MISMATCH = CheckResult(None, "logits differ")


def describe_device(**changes):
    return CheckResult(PROPERTIES._replace(**changes)._asdict())


@pytest.fixture
def result_directory(tmp_path, monkeypatch):
    directory = tmp_path / "results"
    monkeypatch.setattr(checks, "machine", mock.Mock(get_kernel_directory=lambda: directory))
    return directory


@pytest.fixture
def mock_gpu(result_directory, monkeypatch):
    """Provide a GPU that passes every check. Return their results, and their call counts."""
    results = {QUERY: describe_device(), SELF_TEST: CheckResult(0.01), TRIAL: CheckResult(2.0)}
    call_counts = Counter()

    def run_check(check, max_bytes):
        call_counts[name := getattr(check, "func", check).__name__] += 1
        return results[name]

    monkeypatch.setattr(selection, "list_gpus", lambda: [GPU])
    monkeypatch.setattr(selection, "_leaked_bytes", 0)
    monkeypatch.setattr(qualification, "run_check", run_check)
    monkeypatch.setattr(qualification, "load_kernels", mock.Mock())
    monkeypatch.setattr(qualification, "find_module_path", lambda name: name)
    return results, call_counts


@pytest.fixture
def select_gpu(store, mock_gpu):
    """Return a function that gives the GPU, the checks that ran but the query, and any messages."""
    default_results, call_counts = mock_gpu

    def select_gpu(device="auto", memory=4096 * MIB, threads=1, model=(), results=(), **options):
        options, messages = PlanOptions(memory, threads, device=device, **options), []
        call_counts.clear()
        with mock.patch.dict(default_results, results):
            gpu = selection.find_gpu(StoredModel.open(store(*model)), options, messages.append)
        return gpu, [name for name in call_counts if name != QUERY], " ".join(messages)

    return select_gpu


def test_auto_selects_a_passing_gpu_and_checks_it_once(select_gpu):
    gpu = replace(GPU, vram_bytes=GPU.vram_bytes * 9 // 10)
    assert select_gpu()[:2] == (gpu, [SELF_TEST, TRIAL])
    assert select_gpu(vram=1024 * MIB) == (replace(GPU, vram_bytes=1024 * MIB), [], "")
    assert select_gpu("cpu") == (None, [], "")


def test_slower_gpu_is_used_only_on_request(select_gpu):
    assert select_gpu("cuda")[1] == [SELF_TEST]
    for expected_checks in ([TRIAL], []):
        gpu, actual_checks, messages = select_gpu(results={TRIAL: CheckResult(0.5)})
        assert (gpu, actual_checks) == (None, expected_checks)
        assert "the CPU was 2.0 times as fast" in messages
    assert select_gpu("cuda")[0]
    with mock.patch.object(time, "time", return_value=time.time() + 8 * 86400):
        assert select_gpu()[1] == [TRIAL]


def test_another_store_or_thread_count_repeats_the_checks(select_gpu):
    select_gpu()
    assert select_gpu(threads=2)[1] == [TRIAL]
    assert select_gpu(kv_bits=8)[1] == select_gpu(model=["granitemoe"])[1] == [SELF_TEST, TRIAL]


def test_budget_that_moves_weights_to_another_tier_repeats_the_checks(select_gpu):
    with pytest.raises(flashstream.BudgetError) as error:
        select_gpu("cuda", vram=MIB)
    select_gpu()
    vram = error.value.minimum
    while (result := select_gpu(vram=vram - 65536))[0] and not result[1]:
        vram -= 65536
    assert result[1] == [SELF_TEST, TRIAL]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"memory": 230 * MIB}, "budget of 230 MiB is too small"),
        ({"vram": 100 * MIB}, "VRAM is too little"),
        ({"vram": 9000 * MIB}, "more than the 8,192 MiB"),
        ({"results": {SELF_TEST: MISMATCH}}, "the self-test failed: logits differ"),
        ({"results": {QUERY: describe_device(capability=70)}}, "capability 7.0, .* need 7.5"),
        ({"results": {QUERY: describe_device(uuid="MIG")}}, "needs --vram"),
        ({"results": {QUERY: CheckResult.from_failure("no device")}}, "CUDA failed: no device"),
    ],
)
def test_auto_falls_back_and_cuda_raises_with_the_reason(select_gpu, options, reason):
    gpu, check_names, messages = select_gpu(**options)
    assert gpu is None
    assert TRIAL not in check_names
    assert re.search(f"Not using the GPU: .*{reason}", messages)
    with pytest.raises(flashstream.FlashStreamError, match=reason):
        select_gpu("cuda", **options)


def test_missing_kernel_is_reported_before_the_self_test(select_gpu, monkeypatch):
    limited = replace(CAPABILITIES, operations=frozenset())
    monkeypatch.setattr(selection, "list_gpus", lambda: [replace(GPU, capabilities=limited)])
    reason = "it has no kernel for Gated DeltaNet layers"
    assert select_gpu(model=["qwen3-next"]) == (None, [], f"Not using the GPU: {reason}")
    with pytest.raises(flashstream.FlashStreamError, match=f"^cannot use the GPU: {reason}$"):
        select_gpu("cuda", model=["qwen3-next"])


def test_budget_comes_from_the_gpu_that_cuda_uses(select_gpu, monkeypatch):
    other = replace(GPU, uuid="GPU-5678", vram_bytes=20480 * MIB)
    monkeypatch.setattr(selection, "list_gpus", lambda: [other, GPU])
    assert select_gpu()[0].vram_bytes == GPU.vram_bytes * 9 // 10


def test_jetson_without_nvml_has_one_budget(select_gpu, monkeypatch, tmp_path):
    error = pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    monkeypatch.setattr(pynvml, "nvmlInit", mock.Mock(side_effect=error))
    monkeypatch.setattr(selection, "list_gpus", devices.list_gpus)
    monkeypatch.setattr(devices, "JETSON_RELEASE_PATH", path := tmp_path / "release")
    assert select_gpu() == (None, [], "")
    path.write_text("# R36 (release)")
    gpu = select_gpu(results={QUERY: describe_device(is_integrated=True)})[0]
    assert (gpu.is_integrated, gpu.vram_bytes) == (True, 4096 * MIB)


def test_gpu_is_listed_without_a_memory_figure(monkeypatch):
    error = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    nvml = mock.Mock(NVMLError=pynvml.NVMLError, nvmlDeviceGetCount=lambda: 1)
    nvml.nvmlDeviceGetMemoryInfo.side_effect = error
    monkeypatch.setattr(devices, "pynvml", nvml)
    assert [gpu.vram_bytes for gpu in devices.list_gpus()] == [0]


@pytest.mark.parametrize(("platform", "reason"), [("win32", "WSL2"), ("linux", "pip install")])
def test_triton_is_needed_only_without_cached_kernels(select_gpu, tmp_path, platform, reason):
    with mock.patch.multiple(
        qualification,
        find_module_path=lambda name: name != "triton",
        machine=mock.Mock(get_kernel_directory=lambda: tmp_path),
        sys=mock.Mock(platform=platform),
    ):
        assert reason in select_gpu()[2]
        (tmp_path / "sm_86-0").mkdir()
        (tmp_path / "sm_86-0/0.cubin").touch()
        assert select_gpu()[0]


@pytest.mark.parametrize(
    ("failure", "is_repeated"),
    [
        (CheckResult.from_failure("the GPU ran out of memory in cuMemAlloc"), [True, False]),
        (CheckResult.from_failure("failed with CUDA_ERROR_DEVICE_UNAVAILABLE"), [True, False]),
        (CheckResult.from_failure("it took over 600 s"), [False, True]),
        (MISMATCH, [False, False]),
    ],
)
def test_failure_is_retried_after_its_ttl(select_gpu, failure, is_repeated):
    select_gpu(results={SELF_TEST: failure})
    immediate_checks = select_gpu()[1]
    with mock.patch.object(time, "time", return_value=time.time() + 86400):
        assert [SELF_TEST in immediate_checks, SELF_TEST in select_gpu()[1]] == is_repeated
    assert select_gpu("cuda")[0]


@pytest.mark.parametrize("changed", ["driver", "uuid", "variable", "library"])
def test_environment_change_repeats_the_self_test(select_gpu, changed, monkeypatch, tmp_path):
    (library := tmp_path / "triton.py").write_text("__version__ = '3.9'")
    monkeypatch.setattr(checks, "find_spec", lambda name: mock.Mock(origin=str(library)))
    assert select_gpu(results={SELF_TEST: MISMATCH})[0] is select_gpu()[0] is None
    if changed == "variable":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    elif changed == "library":
        library.write_text("__version__ = '3.10'")
    else:
        other = {"driver": "590.2"} if changed == "driver" else {"uuid": "GPU-01234"}
        monkeypatch.setattr(selection, "list_gpus", lambda: [replace(GPU, **other)])
    assert select_gpu()[0]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: data.replace(b"Infinity", b"0"),
        lambda data: b"null",
        None,
    ],
)
def test_corrupt_result_files_are_replaced(select_gpu, corrupt, result_directory):
    gpu = select_gpu()[0]
    for path in [*result_directory.iterdir()]:
        if corrupt:
            path.write_bytes(corrupt(path.read_bytes()))
        else:
            path.unlink()
            (path / "directory").mkdir(parents=True)
    assert [select_gpu()[:2], select_gpu()[:2]] == [(gpu, [SELF_TEST, TRIAL]), (gpu, [])]


@pytest.mark.parametrize(
    ("program", "timeout_s", "reason", "ttl_s"),
    [
        ("buffer = b'x' * (200 << 20); time.sleep(99)", 60, "memory in the 164 MiB", 0),
        ("time.sleep(99)", 0.1, "took over", 3600),
        ("raise ImportError('no libcuda')", 60, "ImportError: no libcuda", 3600),
        ("os.kill(os.getpid(), 9)", 60, "killed", 0),
    ],
)
def test_check_has_memory_and_time_limits(monkeypatch, program, timeout_s, reason, ttl_s):
    monkeypatch.setattr(checks, "COMMAND", [sys.executable, "-c", f"import os, time; {program}"])
    monkeypatch.setattr(checks, "TIMEOUT_S", timeout_s)
    children = psutil.Process().children()
    result = checks.run_check(None, 164 * MIB)
    assert reason in result.error_message
    assert result.ttl_s == ttl_s
    assert psutil.Process().children() == children


@pytest.mark.parametrize(
    ("error", "ttl_s"),
    [(GpuMismatchError("x"), math.inf), (flashstream.StoreError("x"), 0), (ValueError("x"), 3600)],
)
def test_error_of_a_check_sets_its_ttl(error, ttl_s):
    assert worker.call_check(mock.Mock(side_effect=error)).ttl_s == ttl_s


@pytest.mark.skipif(HAS_GPU, reason="a GPU is present")
def test_subprocess_reports_a_missing_cuda_driver(store, mock_gpu, monkeypatch):
    monkeypatch.setattr(qualification, "run_check", checks.run_check)
    with pytest.raises(flashstream.FlashStreamError, match=r"starting CUDA failed: .*(cuda|CUDA)"):
        flashstream.load(store(), "4G", device="cuda")


@pytest.fixture
def driver(mock_gpu, monkeypatch):
    monkeypatch.setattr(selection, "list_gpus", lambda: [replace(GPU, vram_bytes=256 * MIB)])
    monkeypatch.setattr("flashstream.gpu.precompile.precompile_kernels", lambda *_: [])
    monkeypatch.setattr("flashstream.assembly.open_driver", lambda names: SimulatedDriver())
    return SimulatedDriver


@pytest.mark.simulated
@pytest.mark.parametrize("method", ["allocate_vram", "register_host", "launch"])
def test_start_failure_falls_back_and_releases_resources(store, driver, method):
    tokens, messages = tiny.make_tokens(5), []
    with flashstream.load(store(), device="cpu") as model:
        expected = model.logits(tokens)
    file_count = len(psutil.Process().open_files())
    with mock.patch.object(driver, method, side_effect=RuntimeError("no kernel image\ndetails")):
        with flashstream.load(store(), "4G", notify=messages.append) as model:
            assert (model.device, model.plan.gpu, model.plan.vram) == ("cpu", None, None)
            assert np.array_equal(model.logits(tokens), expected)
        assert re.match(r"Not using the GPU.*no kernel image$", messages[-1])
        with pytest.raises(flashstream.FlashStreamError, match="no kernel image"):
            flashstream.load(store(), "4G", device="cuda")
    assert len(psutil.Process().open_files()) <= file_count


@pytest.mark.simulated
def test_fallback_budget_excludes_leaked_ram(store, driver, monkeypatch):
    resident, arenas, real_arena = {"freed heap": 50 * MIB}, [], cpu_device.Arena

    def create_arena(nbytes):
        assert not any(earlier() for earlier in arenas)
        arenas.append(weakref.ref(arena := real_arena(nbytes)))
        return arena

    def fail(*arguments):
        resident["CUDA"] = 256 * MIB
        raise RuntimeError("no kernel image")

    cpu_plan = flashstream.load(store(), "4G", context=64, device="cpu").plan
    with (
        mock.patch.object(driver, "launch", fail),
        mock.patch.object(cpu_device, "Arena", create_arena),
        mock.patch.object(
            psutil.Process, "memory_info", lambda _: mock.Mock(rss=sum(resident.values()))
        ),
        mock.patch.object(
            checks.machine, "release_startup_memory", lambda: resident.pop("freed heap", 0)
        ),
    ):
        model = flashstream.load(store(), "4G", context=64)
    assert (model.device, len(arenas)) == ("cpu", 2)
    assert model.plan.requirements.runtime_bytes == cpu_plan.requirements.runtime_bytes + 256 * MIB
    assert flashstream.load(store(), "4G", context=64).device == "cuda"  # the failure is not cached


@pytest.mark.simulated
def test_corrupt_store_raises_store_error(store_copy, driver):
    shutil.rmtree(store_copy / StoredModel.open(store_copy).entries[TableKey(TableRole.HEAD)].path)
    with pytest.raises(flashstream.StoreError):
        flashstream.load(store_copy, "4G", device="cuda")


@pytest.mark.skipif(HAS_GPU, reason="a GPU is present")
def test_cuda_without_a_gpu_prints_one_error_line(run, store):
    result = run("generate", store(), "--prompt", "a", "--device", "cuda")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "cannot use the GPU" in result.stderr


@pytest.mark.gpu
def test_real_gpu_passes_its_checks_and_runs(store, result_directory, monkeypatch):
    monkeypatch.setattr(selection, "list_gpus", devices.list_gpus)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    messages = []
    with flashstream.load(store("granitemoe"), "8G", vram="2G", notify=messages.append) as model:
        assert model.device == "cuda" or "times as fast in a timed trial" in messages[-1]
    assert len([*result_directory.iterdir()]) == 3
    with flashstream.load(store("granitemoe"), "8G", vram="2G", device="cuda") as model:
        assert model.chat("the fox", max_tokens=8, ignore_eos=True).read()
