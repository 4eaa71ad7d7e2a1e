"""The GPU's dense FFN operators, with neurons in VRAM and in RAM."""

import numpy as np
import pytest
from ffn_harness import LAPTOP, Ffn, make_mask, open_gpu

from flashstream.kernels.ops import NeuronRange
from flashstream.store.encodings import ENCODINGS

pytest.importorskip("triton")

QUICK_ENCODINGS = {"bf16", "q6", "q4", "Q3_K", "Q5_K", "IQ2_S", "F8_E4M3", "NVFP4_S"}


@pytest.fixture
def gpu():
    with open_gpu() as harness:
        yield harness


@pytest.mark.parametrize(
    "encoding",
    [
        pytest.param(name, marks=() if name in QUICK_ENCODINGS else pytest.mark.slow)
        for name in ENCODINGS
        if name != "bytes"
    ],
)
def test_every_column_encoding_matches_numpy(gpu, encoding):
    ffn = Ffn(gpu, encoding, up="f32", shape=(288, 136), rows=1)
    for token_count, tolerance in ((1, 1e-5), (9, 3e-3)):
        x = gpu.make_values(token_count, ffn.width)
        ffn.check(ffn.run_dense(x), x, tolerance=tolerance)


@pytest.mark.parametrize("token_count", [2, 19])
@pytest.mark.parametrize(
    "options",
    [
        {"down": "Q6_K", "up": "Q4_K"},
        {"down": "Q4_K", "up": "Q5_K", "gate": "IQ4_XS"},
        {"down": "q8", "rows": 1, "shape": (200, 72)},
        {"down": "bf16", "shape": (77, 200)},
    ],
    ids=str,
)
def test_row_encodings_and_ragged_shapes(gpu, options, token_count):
    ffn = Ffn(gpu, **options)
    x = gpu.make_values(token_count, ffn.width)
    ffn.check(ffn.run_dense(x), x)


@pytest.mark.parametrize("cpu_fraction", [0, 0.5, 1])
@pytest.mark.parametrize(("encoding", "token_count"), [("f32", 1), ("q8", 3), ("q8", 10)])
def test_neurons_in_ram_are_divided_between_uploads_and_the_cpu(
    gpu, encoding, token_count, cpu_fraction
):
    ffn, x = Ffn(gpu, encoding), gpu.make_values(token_count, 256)
    ffn.context.rates.forced_cpu_fraction = cpu_fraction
    ffn.check(ffn.run_dense(x, vram_count=128, bounds=[64, 256]), x)
    assert gpu.ops.cpu_neurons.computed_bytes == cpu_fraction * 384 * ffn.table.chunk_bytes
    assert ffn.context.uploads.uploaded_bytes >= (1 - cpu_fraction) * 384 * ffn.table.chunk_bytes
    mask = make_mask(token_count, ffn.count)
    ffn.check(ffn.run_dense(x, vram_count=128, mask=mask), x, mask)
    ffn.check(ffn.run_predicted(x, mask, hot_fraction=0.4, bounds=[256]), x, mask)


def test_no_selected_neuron_gives_zeros(gpu):
    ffn = Ffn(gpu)
    assert not ffn.run_predicted(gpu.make_values(1, 256), np.zeros((1, 512), bool), 0.5).any()


@pytest.mark.parametrize("properties", [None, LAPTOP], ids=["default", "laptop"])
@pytest.mark.parametrize("encoding", ["f16", "Q4_1"])
def test_repeatable_bits_depend_on_neither_tiers_nor_ranges_nor_other_tokens(encoding, properties):
    with open_gpu(properties=properties) as gpu:
        ffn, x = Ffn(gpu, encoding, shape=(128, 64), rows=1), gpu.make_values(2, 64)
        ffn.context.is_repeatable, ffn.context.rates.forced_cpu_fraction = True, 1
        ffn.check(expected := ffn.run_dense(x), x)
        np.testing.assert_array_equal(ffn.run_dense(x[1:], 32, [96]), expected[1:])
        mask = make_mask(2, ffn.count, density=0.4)
        ffn.check(expected := ffn.run_predicted(x, mask, 1), x, mask)
        np.testing.assert_array_equal(ffn.run_predicted(x[1:], mask[1:], 0.5, [64]), expected[1:])
        assert not gpu.ops.cpu_neurons.computed_bytes


@pytest.mark.parametrize(("token_count", "is_repeatable"), [(2, False), (2, True), (9, False)])
def test_nan_reaches_only_its_own_token(gpu, token_count, is_repeatable):
    ffn, x = Ffn(gpu), gpu.make_values(token_count, 256)
    ffn.context.is_repeatable, x[0, 5] = is_repeatable, np.nan
    actual = ffn.run_dense(x, bounds=[256])
    assert np.isnan(actual[0]).all()
    ffn.check(actual[1:], x[1:])


def test_tensor_cores_take_values_beyond_the_range_of_float16(gpu):
    ffn, x = Ffn(gpu), gpu.make_values(9, 256) * np.logspace(-2, 6, 9, dtype="f4")[:, None]
    ffn.check(ffn.run_dense(x), x, tolerance=3e-3)


@pytest.mark.parametrize(("encoding", "token_count"), [("f32", 1), ("q4", 1), ("q4", 9)])
def test_real_tiles_split_the_neurons(encoding, token_count):
    with open_gpu(properties=LAPTOP) as gpu:
        ffn, x = Ffn(gpu, encoding, shape=(1088, 32), rows=1), gpu.make_values(token_count, 32)
        ffn.check(ffn.run_dense(x), x)
        mask = make_mask(token_count, ffn.count, density=0.05)
        ffn.check(ffn.run_predicted(x, mask, hot_fraction=1), x, mask)


def test_ffn_in_vram_replays_from_a_graph(gpu):
    ffn, x = Ffn(gpu), gpu.make_values(2, 256)
    ffn.run_dense(x[:1])
    job, device = ffn.job, gpu.device
    (graph := device.create_graph()).resume_capture()
    gpu.ops.begin_neurons(job)
    gpu.ops.run_neurons(job, NeuronRange(0, ffn.count, None, job.x))
    gpu.ops.end_neurons(job)
    graph.pause_capture()
    graph.add_break()
    device.write_array(job.x.address, x[1])
    device.replay_graph(graph, 0)
    ffn.check(gpu.read(job.y), x[1:])
    assert graph.launch_count == 2
