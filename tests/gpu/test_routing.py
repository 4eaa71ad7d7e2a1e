"""What only the GPU's routing and row kernels do: fusion, the mirror, and real tile sizes."""

import numpy as np
import pytest
from ops_harness import load_library, open_harness, softmax
from routing_reference import allocate_routes, check_routes, read_array

from flashstream.errors import UnsupportedError
from flashstream.kernels.ops import RouterJob, RouterParams

EXPERT_COUNT, TOP_K, WIDTH, EPSILON = 20, 3, 168, 1e-3


@pytest.fixture(scope="module")
def library():
    return load_library()


@pytest.fixture
def harness(library):
    with open_harness("cuda", library) as harness:
        yield harness


def count_commands(harness, run):
    (graph := harness.device.create_graph()).resume_capture()
    run()
    graph.pause_capture()
    return graph.launch_count


def normalize(values, weight):
    return values / np.sqrt((values**2).mean(-1, keepdims=True) + EPSILON) * weight


def view_mirror(harness, tensor):
    data = harness.device.get_host_view(tensor.address, tensor.row_count * tensor.stride)
    return data.view(np.float32).reshape(tensor.row_count, -1)[:, : tensor.width]


@pytest.mark.parametrize("is_in_place", [False, True])
def test_add_norm_and_bias_are_one_launch_with_the_bits_of_three(harness, is_in_place):
    ops, (a, b), vectors = (
        harness.ops,
        harness.make_values(2, 5, WIDTH),
        harness.make_values(2, WIDTH),
    )
    weight, bias, results = *map(harness.bind, vectors), []
    for separate, expected_count in (lambda: None, 1), (harness.device.record_event, 3):
        x, addend = harness.upload(a), harness.upload(b)
        y = x if is_in_place else harness.make_output(5, WIDTH)
        (graph := harness.device.create_graph()).resume_capture()
        ops.add(x, addend, 0.3)
        separate()
        ops.norm(x, weight, EPSILON, False, y)
        separate()
        ops.add_bias(y, bias)
        graph.pause_capture()
        assert graph.launch_count == expected_count
        results.append([harness.read(x), harness.read(y)])
    np.testing.assert_array_equal(*results)
    harness.check(y, normalize(a + 0.3 * b, vectors[0]) + vectors[1])


def test_norm_that_overwrites_the_addend_is_a_separate_launch(harness):
    (a, b), weight = harness.make_values(2, 3, WIDTH), harness.make_values(WIDTH)
    x, addend, bound_weight = harness.upload(a), harness.upload(b), harness.bind(weight)

    def run():
        harness.ops.add(x, addend, 1.0)
        harness.ops.norm(x, bound_weight, EPSILON, False, addend)

    assert count_commands(harness, run) == 2
    harness.check(addend, normalize(a + b, weight))


def test_combine_reads_the_host_experts_from_the_mirror_and_ignores_skipped_ones(harness):
    ops, context, logits = harness.ops, harness.device.context, harness.make_values(4, EXPERT_COUNT)
    context.mirrors_routes, routes = True, allocate_routes(harness, 4, TOP_K, EXPERT_COUNT)
    ops.route(RouterJob(harness.upload(logits), RouterParams()), routes)
    experts = read_array(harness, routes.expert_indices, 4, TOP_K)
    rows = read_array(harness, routes.row_indices, 4, TOP_K)
    values, state = harness.make_values(4 * TOP_K, WIDTH), harness.make_values(4, WIDTH)
    weights, vram_values = softmax(np.take_along_axis(logits, experts, 1)), values.copy()
    vram_values[rows[experts % 2 == 1]] = vram_values[rows[0, 2]] = np.nan
    view_mirror(harness, outputs := harness.upload(vram_values))[:] = values
    view_mirror(harness, outputs)[rows[experts % 2 == 0]] = np.nan
    ops.host_experts[1::2], experts[0, 2], weights[0, 2] = 1, -1, 0
    harness.device.write_array(routes.expert_indices, experts)
    x, y, weight = harness.upload(state), harness.make_output(4, WIDTH), harness.bind(state[0])

    def run():
        ops.combine(x, outputs, routes, 0.5)
        ops.norm(x, weight, EPSILON, False, y)

    assert count_commands(harness, run) == 1
    harness.check(x, expected := state + 0.5 * np.einsum("tr,trh->th", weights, values[rows]))
    harness.check(y, normalize(expected, state[0]))


class TwoRouters:
    """A layer's router, and the next layer's norm and router."""

    def __init__(self, harness):
        self.harness = harness
        self.matrices = harness.make_values(2, EXPERT_COUNT, WIDTH) / 8
        self.biases, self.weight = harness.make_values(2, EXPERT_COUNT), harness.make_values(WIDTH)
        self._handles = [*map(harness.bind, (*self.matrices, *self.biases, self.weight))]

    def upload(self, h, x):
        harness, count = self.harness, len(h)
        self.h, self.x = harness.upload(h), harness.upload(x)
        self.normed, self.packed = (harness.make_output(count, WIDTH) for _ in range(2))
        self.logits = harness.make_output(count, EXPERT_COUNT)
        self.routes = allocate_routes(harness, count, TOP_K, EXPERT_COUNT)

    def route(self):
        ops, (matrix, _, bias, *_) = self.harness.ops, self._handles
        ops.compute_router_logits(self.h, matrix, bias, self.packed, self.logits)
        ops.route(RouterJob(self.logits, RouterParams(), expert_input=self.h), self.routes)

    def compute_early_logits(self):
        ops, (_, matrix, _, bias, weight) = self.harness.ops, self._handles
        ops.norm(self.x, weight, EPSILON, False, self.normed)
        ops.compute_router_logits(self.normed, matrix, bias, self.packed, self.logits)

    def route_and_predict(self):
        self.route()
        self.compute_early_logits()
        self.host_job = self.harness.ops.mirror_router_logits(
            RouterJob(self.logits, RouterParams())
        )

    def get_early_logits(self, x):
        return normalize(x, self.weight) @ self.matrices[1].T + self.biases[1]


@pytest.mark.parametrize(
    ("token_count", "has_gpu_tiles"), [(1, False), (8, False), (3, True), (40, False), (9, True)]
)
def test_routes_inputs_and_early_logits_reach_the_mirror(harness, token_count, has_gpu_tiles):
    context, routers = harness.device.context, TwoRouters(harness)
    context.mirrors_routes = context.is_repeatable = True
    if has_gpu_tiles:
        context.properties = context.properties._replace(is_interpreted=False)
    h, x = harness.make_values(2, token_count, WIDTH)
    routers.upload(h, x)
    assert count_commands(harness, routers.route_and_predict) == (1 if token_count <= 8 else 3)
    harness.device.wait_for_event(harness.device.record_event())

    assert routers.host_job.logits == context.get_mirror_tensor(routers.logits)
    early_logits = view_mirror(harness, routers.logits)
    np.testing.assert_allclose(early_logits, routers.get_early_logits(x), atol=1e-4)
    np.testing.assert_array_equal(view_mirror(harness, routers.h), h)
    logits = h @ routers.matrices[0].T + routers.biases[0]
    experts = np.argsort(-logits)[:, :TOP_K]
    expected = experts, softmax(np.take_along_axis(logits, experts, 1)), EXPERT_COUNT
    check_routes(harness, routers.routes, *expected, harness.device.get_host_view)
    check_routes(harness, routers.routes, *expected)
    assert not harness.device.copy_to_host(context.counters, 4 * 64).any()


def test_operators_after_a_route_reach_vram_unless_they_are_mirrored(harness):
    routers, (h, x) = TwoRouters(harness), harness.make_values(2, 2, WIDTH)
    routers.upload(h, x)
    routers.route()
    routers.compute_early_logits()
    harness.check(routers.normed, normalize(x, routers.weight))
    harness.check(routers.logits, routers.get_early_logits(x), 1e-2)


def test_repeatable_routing_gives_a_token_the_same_bits_in_any_pass(harness):
    harness.device.context.is_repeatable = True
    routers, h, results = TwoRouters(harness), harness.make_values(37, WIDTH), []
    for rows in h, h[-5:], h[-1:]:
        routers.upload(rows, rows)
        routers.route()
        results.append(
            read_array(harness, routers.routes.weights, len(rows), TOP_K, dtype="f4")[-1]
        )
    np.testing.assert_array_equal(results[1:], results[:-1])


@pytest.mark.parametrize("params", [RouterParams(), RouterParams("sigmoid", False, 1.0, 4, 2)])
def test_non_finite_logits_give_distinct_experts_and_nan_weights(harness, params):
    logits = harness.make_values(4, EXPERT_COUNT)
    logits[0], logits[1], logits[2, 7], logits[3, 9] = np.nan, -np.inf, np.nan, -np.nan
    routes = allocate_routes(harness, 4, TOP_K, EXPERT_COUNT)
    harness.ops.route(RouterJob(harness.upload(logits), params), routes)
    for experts in read_array(harness, routes.expert_indices, 4, TOP_K):
        assert len({*experts} & {*range(EXPERT_COUNT)}) == TOP_K
    assert np.isnan(read_array(harness, routes.weights, 4, TOP_K, dtype="f4")).all()


def test_route_rejects_more_experts_than_the_limit(harness):
    job = RouterJob(harness.make_output(1, 4097), RouterParams())
    with pytest.raises(UnsupportedError, match="4,097 experts"):
        harness.ops.route(job, None)
