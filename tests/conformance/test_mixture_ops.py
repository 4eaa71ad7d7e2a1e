import numpy as np
import pytest
from ops_harness import silu, softmax
from routing_reference import allocate_routes

from flashstream.kernels.cpu.runtime.library import KernelLibrary
from flashstream.kernels.expert_table import FAST_DECAY, LOADED, NEEDED, SLOW_DECAY, UNUSED, USED
from flashstream.kernels.ops import FfnJob, RouterJob, RouterParams
from flashstream.store.layouts import Matrix
from flashstream.streaming.expert_cache import ExpertCache
from flashstream.systems import machine
from flashstream.utils.activations import Activation

TOKEN_COUNT, EXPERT_COUNT, TOP_K, HIDDEN_SIZE, NEURON_COUNT = 3, 6, 2, 32, 32
ROW_COUNT = TOKEN_COUNT * TOP_K

# A GPU leaves the operators that use the expert cache to the CPU.
pytestmark = pytest.mark.parametrize("harness", ["cpu"], indirect=True)


def make_cache(loaded_experts):
    kernels = KernelLibrary(machine.get_kernel_directory(), [], print)
    cache = ExpertCache(kernels, [EXPERT_COUNT], [])
    cache.load_state[loaded_experts], cache.state["min_probability"] = LOADED, 0.25
    return cache


def read_list(values):
    return values[1 : 1 + values[0]].tolist()


def route(harness, logits, params):
    routes = allocate_routes(harness, len(logits), TOP_K, logits.shape[1])
    harness.ops.route(RouterJob(harness.upload(logits), params), routes)
    harness.device.synchronize()
    return routes


def test_mixture_matches_numpy_when_experts_load_late(harness):
    ops, cache = harness.ops, make_cache([0, 2, 4])
    (table,) = cache.tables
    values, residual = harness.make_values(2, TOKEN_COUNT, HIDDEN_SIZE)
    logits = harness.make_values(TOKEN_COUNT, EXPERT_COUNT)
    up = harness.make_values(EXPERT_COUNT, 2 * NEURON_COUNT, HIDDEN_SIZE) / 8
    down = harness.make_values(EXPERT_COUNT, HIDDEN_SIZE, NEURON_COUNT) / 8
    parts = {
        name: (Matrix("f32", len(rows), rows.shape[1], len(rows) // EXPERT_COUNT), rows)
        for name, rows in {"up": np.vstack(up), "down": np.vstack(down)}.items()
    }
    widths = HIDDEN_SIZE, 2 * NEURON_COUNT, NEURON_COUNT, NEURON_COUNT, HIDDEN_SIZE
    tensors = [harness.make_output(ROW_COUNT, width) for width in widths]
    job = FfnJob(harness.bind_table(**parts), Activation("silu"), harness.upload(values), *tensors)

    routes, experts = route(harness, logits, RouterParams()), np.argsort(-logits)[:, :TOP_K]
    ops.resolve_experts(routes, TOKEN_COUNT, table)
    ops.begin_experts(job)
    ops.matmul_id(job, routes, table, 3)
    harness.device.synchronize()
    assert read_list(table.missing) == sorted({*experts.ravel()} - {0, 2, 4}) != []
    assert cache.layers["use_count"][0] == len({*experts.ravel()})
    table.records["load_state"] = LOADED
    ops.matmul_id(job, routes, table, 1)
    ops.combine(y := harness.upload(residual), job.y, routes, 0.5)

    gate_up = np.einsum("trnh,th->trn", up[experts], values)
    outputs = np.einsum(
        "trhn,trn->trh", down[experts], silu(gate_up[..., ::2]) * gate_up[..., 1::2]
    )
    weights = softmax(np.take_along_axis(logits, experts, 1))
    harness.check(y, residual + 0.5 * np.einsum("tr,trh->th", weights, outputs))


@pytest.mark.parametrize("token_count", [1, 3])
def test_combine_splits_a_wide_row_among_tasks(harness, token_count):
    logits, residual = (harness.make_values(token_count, width) for width in (EXPERT_COUNT, 1000))
    routes, row_count = route(harness, logits, RouterParams()), token_count * TOP_K
    outputs = harness.make_values(row_count, 1000)
    harness.ops.combine(y := harness.upload(residual), harness.upload(outputs), routes, 1.0)
    rows = harness.device.read_bytes(routes.row_indices, 8 * row_count).view(np.int64)
    weights = softmax(-np.sort(-logits)[:, :TOP_K])
    terms = weights[..., None] * outputs[rows.reshape(token_count, TOP_K)]
    harness.check(y, residual + terms.sum(1))


@pytest.mark.parametrize("layer_count", [1, 2])
def test_a_lookup_in_several_tasks_updates_every_record(harness, layer_count):
    kernels, expert_count = KernelLibrary(machine.get_kernel_directory(), [], print), 201
    cache = ExpertCache(kernels, [expert_count] * layer_count, [], layer_count)
    for name, value in dict(slow_count=1, fast_count=1, probability=0.5, in_use=NEEDED).items():
        cache.records[name] = value
    logits, records = harness.make_values(1, expert_count), cache.tables[-1].records
    harness.ops.resolve_experts(route(harness, logits, RouterParams()), 1, cache.tables[-1])
    harness.device.synchronize()
    is_selected = np.isin(np.arange(expert_count), np.argsort(-logits[0])[:TOP_K])
    np.testing.assert_allclose(records["slow_count"], SLOW_DECAY + is_selected, rtol=1e-6)
    np.testing.assert_allclose(records["fast_count"], FAST_DECAY + is_selected, rtol=1e-6)
    unselected_state = UNUSED if layer_count == 1 else USED  # a single layer follows itself
    assert (records["in_use"] == np.where(is_selected, NEEDED, unselected_state)).all()
    assert not (records["probability"].any() or cache.records["in_use"][:-expert_count].any())
