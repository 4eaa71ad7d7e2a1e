import pytest
from gpu_drivers import HAS_GPU, open_driver

from flashstream.assembly import CPU_ONLY
from flashstream.kernels.cuda.capabilities import CAPABILITIES
from flashstream.planning.options import PlanOptions
from flashstream.planning.requirements import compute_requirements
from flashstream.planning.stored_model import StoredModel
from flashstream.systems.hardware import Gpu


@pytest.fixture
def use_gpu(monkeypatch):
    """Return a function that makes loading find a GPU with a VRAM budget, with no self-test."""

    def use_gpu(vram, seed=0, create_driver=open_driver):
        gpu = Gpu("test", vram, CAPABILITIES)
        monkeypatch.setattr("flashstream.assembly.open_driver", lambda names: create_driver(seed))
        if not HAS_GPU or create_driver is not open_driver:
            monkeypatch.setattr("flashstream.gpu.precompile.precompile_kernels", lambda *_: [])
        monkeypatch.setattr(
            "flashstream.model.find_gpu",
            lambda model, options, notify: gpu if options.device == "cuda" else None,
        )

    return use_gpu


@pytest.fixture
def get_requirements(store):
    return lambda name: compute_requirements(
        StoredModel.open(store(name)), PlanOptions(0, 1), CPU_ONLY
    )
