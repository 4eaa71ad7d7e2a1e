import ctypes
import gc
import hashlib
import os
import shutil
import subprocess
import sys

import mock_hub
import pytest
import tiny
import torch
import transformers
import triton_interpreter  # noqa: F401  # before any model class of transformers imports Triton
from filelock import FileLock

from flashstream.checkpoint.convert import convert
from flashstream.gpu import selection
from flashstream.systems import machine

transformers.LlamaForCausalLM  # noqa: B018  # imported now, so that gc.freeze covers it
torch.set_num_threads(1)  # tests run in parallel, and the models are tiny


@pytest.fixture(scope="module", autouse=True)
def freeze_garbage_collector():
    """Loading a model collects garbage, which would walk all of torch's objects each time."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no NVIDIA GPU")
    is_wine = sys.platform == "win32" and hasattr(ctypes.cdll.ntdll, "wine_get_version")
    if item.get_closest_marker("peak_memory") and is_wine:
        pytest.skip("Wine reads each library whole, and LLVM's has 115 MiB")


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """Return this run's temporary directory, which all xdist workers share."""
    directory = tmp_path_factory.getbasetemp()
    return directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, pytestconfig, shared_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLASHSTREAM_CACHE", str(tmp_path_factory.mktemp("cache")))
        if "NUMBA_CACHE_DIR" not in os.environ:
            # Workers, subprocesses and later runs share kernels, which are keyed by their source.
            cache = getattr(pytestconfig, "cache", None)  # absent with -p no:cacheprovider
            kernel_directory = cache.mkdir("kernels") if cache else shared_directory
            patch.setenv("NUMBA_CACHE_DIR", str(kernel_directory))
        patch.setenv("FLASHSTREAM_DEVICE", "cpu")
        patch.setattr(selection, "list_gpus", list)  # so that `auto` is the CPU, even with a GPU
        yield


@pytest.fixture(scope="session")
def build_once(shared_directory):
    """Return `get_directory(key, build)`, which runs `build(directory)` once for all workers.

    The `repr` of `key` identifies the result. Tests must not modify the directory.
    """

    def get_directory(key, build):
        directory = shared_directory / f"built-{hashlib.sha256(repr(key).encode()).hexdigest()[:8]}"
        with FileLock(directory.with_suffix(".lock")):
            if not (done_marker := directory.with_suffix(".done")).exists():
                shutil.rmtree(directory, ignore_errors=True)  # left by a build that failed
                directory.mkdir()
                build(directory)
                done_marker.touch()
        return directory

    return get_directory


@pytest.fixture(scope="session")
def checkpoint(build_once):
    """Return a getter of read-only checkpoints. `changes` are as for `tiny.make_model`."""

    def get_checkpoint(name="llama", dtype=torch.bfloat16, **changes):
        def build(directory):
            tiny.save_checkpoint(tiny.make_model(name, **changes).to(dtype), directory / name)

        return build_once(("checkpoint", name, dtype, sorted(changes.items())), build) / name

    return get_checkpoint


@pytest.fixture(scope="session")
def store(checkpoint, build_once):
    """Return a getter of read-only stores, each made from `checkpoint(name, dtype, **changes)`."""

    def get_store(name="llama", quant="q8", dtype=torch.bfloat16, **changes):
        source = str(checkpoint(name, dtype, **changes))
        return build_once((source, quant), lambda directory: convert(source, directory, quant))

    return get_store


@pytest.fixture
def store_copy(store, tmp_path):
    """Return a copy of the default store, which a test may modify."""
    return shutil.copytree(store(), tmp_path / "store")


@pytest.fixture
def checkpoint_copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint(), tmp_path / "my modèle")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serve a mock Hub on loopback to this process and its children, with empty caches."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(machine.get_kernel_directory().parent))
    monkeypatch.setenv("FLASHSTREAM_CACHE", str(tmp_path / "cache"))
    with mock_hub.serve_hub(tmp_path / "hf", monkeypatch) as hub:
        yield hub


@pytest.fixture
def run(tmp_path):
    def run_command(*arguments, **options):
        command = [sys.executable, "-m", "flashstream", *map(str, arguments)]
        return subprocess.run(
            command, capture_output=True, encoding="utf-8", cwd=tmp_path, timeout=200, **options
        )

    return run_command


def make_sparse_model(name):
    """Return a model in which about a tenth of the neurons are active, unless `name` is llama."""
    changes = {"ffn_dim": 1100} if "opt" in name else {"intermediate_size": 1100, "mlp_bias": True}
    model = tiny.make_model(name, **changes).requires_grad_(False)
    gate_suffixes = "fc1.bias", "up_proj.bias" if name == "arcee" else "gate_proj.bias"
    for key, bias in model.named_parameters():
        if key.endswith(gate_suffixes) and name != "llama":
            bias -= 2
            # Distant pairs of neurons that are active together, which reordering should find.
            for values in (model.get_parameter(key.replace("bias", "weight")), bias):
                values[256:512], values[768:1024] = values[:256], values[512:768]
    return model.bfloat16()


@pytest.fixture(scope="session")
def calibrated(build_once):
    """Return a getter of read-only calibrated stores, each beside its `model` and `plain` store."""
    from flashstream.calibration.calibrate import calibrate

    def get_store(name="opt", quant="q8"):
        def build(directory):
            source = tiny.save_checkpoint(make_sparse_model(name), directory / "model")
            convert(str(source), directory / "plain", quant)
            calibrate(shutil.copytree(directory / "plain", directory / "store"), token_count=256)

        return build_once(("calibrated", name, quant), build) / "store"

    return get_store
