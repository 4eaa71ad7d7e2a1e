"""The GPU's attention with its real tiles: splits of the keys, fused norms, and repeatable bits."""

import numpy as np
import pytest
from attention_cases import AttentionCase
from gpu_drivers import HAS_GPU
from ops_harness import load_library, open_harness

from flashstream.errors import FlashStreamError
from flashstream.kernels.cuda.runtime.driver import DeviceProperties
from flashstream.kernels.ops import AttentionParams

PARAMS = AttentionParams(6, 2, 32, 0.2, 1, 8192, rotary_dim=32)
LAPTOP = DeviceProperties(86, 4, 99 << 10)


@pytest.fixture(scope="module")
def library():
    return load_library()


@pytest.fixture
def harness(library):
    with open_harness("cuda", library) as harness:
        yield harness


def prefill_case(harness, params, start, length, **vectors):
    """Return a case with `start` cached tokens. Its later launches use a real GPU's tiles."""
    case = AttentionCase(harness, params, length, **vectors)
    case.run([start], scale=0.0)  # as another layer, since a layer chooses its tiles only once
    if not HAS_GPU:
        harness.device.context.properties = LAPTOP
    return case


@pytest.mark.parametrize(("kv_bits", "window"), [(16, 0), (8, 300)])
def test_splits_of_a_long_sequence_are_reduced(harness, kv_bits, window):
    params = PARAMS._replace(kv_head_count=1, kv_bits=kv_bits, window=window)
    case = prefill_case(harness, params, 630, 660, sinks=harness.make_values(6))
    case.check([656, 659, 660], start=630)
    assert not harness.device.read_bytes(harness.device.context.counters, 64).any()


def test_a_group_may_have_more_heads_than_a_tile_has_rows(harness):
    case = prefill_case(harness, PARAMS._replace(head_count=19, kv_head_count=1), 257, 260)
    case.check([259, 260], start=257)


@pytest.mark.parametrize("kv_bits", [16, 8])
def test_repeatable_bits_do_not_depend_on_the_pass(harness, kv_bits):
    params = PARAMS._replace(head_count=3, kv_head_count=1, kv_bits=kv_bits)
    case, context = prefill_case(harness, params, 252, 262), harness.device.context
    harness.device.set_repeatable(True)
    context.scratch = context.scratch[: 1 << 17 if HAS_GPU else 1 << 13]  # for a few tokens
    results = [case.check(ends, start=252) for ends in ([262], [253, 257, 258, 262])]
    np.testing.assert_array_equal(*results)


def test_span_tables_share_one_copy_of_the_used_pages(harness):
    table = harness.make_block_table(4)
    spans = [harness.make_span(0, 10, position, table) for position in (40, 0)]
    first, second = (harness.device.read_bytes(s.address, 40).view(np.int64) for s in spans)
    assert spans[0].address == harness.device.context.spans.start
    assert first[2:].tolist() == [40, second[3], 16]
    pages = harness.device.read_bytes(int(first[3]), 32).view(np.int64)
    np.testing.assert_array_equal(pages, table[:, :2].ravel())


def test_span_tables_that_exceed_their_buffer_are_an_error(harness):
    with pytest.raises(FlashStreamError, match="the span tables need 1,600,088 bytes"):
        harness.make_span(0, 1, 3_199_999, np.zeros((2, 100_000), np.int64))
