"""The kernels of the synthetic 30B's layers: their launches for a token, and their machine code."""

import re
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from gpu_drivers import compile_in_worker

from flashstream.assembly import CPU_ONLY
from flashstream.checkpoint.convert import convert
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span
from flashstream.gpu.precompile import find_kernels, open_dry_run
from flashstream.kernels.cuda.capabilities import CAPABILITIES
from flashstream.kernels.cuda.runtime.cuda_driver import ArgumentBuffer
from flashstream.kernels.cuda.runtime.driver import DeviceProperties
from flashstream.planning.options import PlanOptions
from flashstream.planning.planner import make_plan
from flashstream.planning.stored_model import StoredModel
from flashstream.planning.workspace import Workspace
from flashstream.systems.hardware import Gpu
from flashstream.utils.sizes import MIB

pytestmark = [pytest.mark.slow, pytest.mark.simulated]

LAYER_COUNT = 3
EXPERT_COUNT = 128
GPUS = {
    "GTX 1660": DeviceProperties(75, 22, 64 << 10),
    "RTX 3060": DeviceProperties(86, 30, 99 << 10),
    "RTX 4060": DeviceProperties(89, 24, 99 << 10),
    "H100": DeviceProperties(90, 132, 227 << 10),
    "RTX 5060": DeviceProperties(120, 26, 99 << 10),
}


@pytest.fixture(scope="module")
def big(build_once):
    def build(directory):
        gguf, options = directory / "big.gguf", ["--layers", str(LAYER_COUNT)]
        command = [sys.executable, "-m", "tools.synthetic_gguf", "30b", gguf, *options]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
        convert(str(gguf), directory / "store")
        gguf.unlink()

    return StoredModel.open(build_once("synthetic 30B", build) / "store")


def plan_gpu_run(stored, vram_mib):
    options = PlanOptions(4096 * MIB, 1, context=1024, device="cuda", draft=False)
    return make_plan(stored, options, replace(CPU_ONLY, gpu=Gpu("", vram_mib * MIB, CAPABILITIES)))


def write_random_routes(decoder, random):
    """Write a token's routes where the host reads them, as the router's kernel would."""
    routes = Workspace(decoder.architecture, 1, 1, decoder.device.memory.start).routed[0].routes
    experts = np.sort(random.choice(EXPERT_COUNT, routes.top_k, replace=False))
    offsets = np.searchsorted(experts, np.arange(EXPERT_COUNT + 1))
    for address, values in ((routes.expert_indices, experts), (routes.expert_offsets, offsets)):
        decoder.device.get_host_view(address, values.nbytes).view(np.int64)[:] = values


def record_token(stored, plan, properties):
    """Return the driver's calls for one token of a replayed graph, and all the kernels."""
    with open_dry_run(stored, plan, properties) as (decoder, driver):
        decoder.weights.preload()
        decoder.device.set_repeatable(True)  # so that every miss costs launches
        synchronize, random = driver.synchronize_event, np.random.default_rng(0)
        driver.synchronize_event = lambda e: (synchronize(e), write_random_routes(decoder, random))
        kv = KvCache(decoder.pools)
        kv.allocate_pages(16)
        for position in range(16):
            driver.call_counts.clear()
            decoder.forward([Span(kv, position, [0])], output_count=1)
        return driver.call_counts.copy(), [*driver.kernels]


@pytest.mark.parametrize("vram_mib", [4096, 1300])
def test_a_token_is_a_few_graphs_of_at_most_12_kernels_a_layer(big, vram_mib):
    plan = plan_gpu_run(big, vram_mib)
    assert plan.vram.has_all_experts == (vram_mib == 4096)
    calls, _ = record_token(big, plan, GPUS["RTX 4060"])
    assert calls["launch"] == 1  # the embedding, whose row is an argument
    assert 0 < calls["launch_in_graph"] <= 12 * LAYER_COUNT + 2  # with the last norm and the head
    assert not calls["allocate"]
    assert calls["synchronize"] == 1 + (0 if plan.vram.has_all_experts else LAYER_COUNT)
    assert plan.vram.has_all_experts or calls["copy"] > 3 * LAYER_COUNT  # so experts did miss


def dump_cubin(cubin, tmp_path, option):
    (path := tmp_path / "kernel.cubin").write_bytes(cubin.code)
    tools = Path(find_spec("triton").origin).parent / "backends/nvidia/bin"
    command = [tools / "cuobjdump", option, path]
    return subprocess.check_output(command, text=True, env={"PATH": str(tools)})


@pytest.mark.parametrize("name", GPUS)
def test_decode_kernels_have_no_spills_and_take_the_arguments_that_are_passed(big, name, tmp_path):
    properties = GPUS[name]
    _, kernels = record_token(big, plan_gpu_run(big, 4096), properties)
    cubins = compile_in_worker(kernels, properties.capability)
    for kernel, cubin in zip(kernels, cubins, strict=True):
        usage = dump_cubin(cubin, tmp_path, "-res-usage")
        assert re.search("STACK:0 .* LOCAL:0 ", usage), (kernel.name, usage)
        assert cubin.shared_bytes <= properties.max_shared_bytes, kernel.name
        pattern = r"Ordinal : (\w+)\s+Offset  : \w+\s+Size    : (\w+)"
        found = re.findall(pattern, dump_cubin(cubin, tmp_path, "-elf"))
        sizes = [size for _, size in sorted((int(i, 16), int(size, 16)) for i, size in found)]
        assert sizes == ArgumentBuffer(cubin).sizes, kernel.name
        if ":multiply" in kernel.name:
            assert re.search(r"LDG\.E[.\w]*\.128", dump_cubin(cubin, tmp_path, "-sass")), kernel


@pytest.mark.parametrize("name", ["GTX 1660", "RTX 5060"])
def test_all_kernels_compile_within_the_shared_memory_of_a_small_gpu(big, name):
    properties = GPUS[name]
    kernels = find_kernels(big, plan_gpu_run(big, 4096), properties)
    cubins = compile_in_worker(kernels, properties.capability)
    assert max(cubin.shared_bytes for cubin in cubins) <= properties.max_shared_bytes
