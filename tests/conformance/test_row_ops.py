"""`RowOps`, against NumPy."""

import numpy as np
import pytest
from ops_harness import softmax

from flashstream.kernels.optional_ops import (
    PoolingParams,
    RopeParams,
    RowAttentionJob,
    RowAttentionParams,
    RowCache,
)
from flashstream.store.buffers import PAGE_TOKENS

LENGTH, SPLIT, DIM, ROTARY_DIM, SCALE = 45, 37, 32, 16, 0.2
GROUPED_OFFSET = 48 << 10


def make_spans(harness):
    """Return a prefix, and a continuation that starts inside a page."""
    table = harness.make_block_table(2)
    return [harness.make_span(a, b - a, a, table) for a, b in ((0, SPLIT), (SPLIT, LENGTH))]


def make_float16_values(harness, *shape):
    return harness.make_values(*shape).astype("f2").astype("f4")


def fill_caches(harness, length, *contents):
    """Store each (cache, values [token, width]), and return the sequence's block table."""
    table = harness.make_block_table(-(-length // PAGE_TOKENS))
    span = harness.make_span(0, length, 0, table)
    for cache, values in contents:
        harness.ops.rows.store_rows(cache, harness.upload(values), span)
    return table


def set_multiprocessor_count(harness, count):
    """A GPU divides a token's rows among about this many programs."""
    if harness.is_gpu:
        context = harness.device.context
        context.properties = context.properties._replace(multiprocessor_count=count)


@pytest.mark.parametrize(("interleaved", "inverse"), [(False, False), (True, True)])
def test_apply_rope_matches_numpy(harness, interleaved, inverse):
    heads, angles = harness.make_values(LENGTH, 2, DIM), harness.make_values(LENGTH, 1, 8)
    x = harness.upload(heads.reshape(LENGTH, -1))
    address = harness.upload_array(np.dstack([np.cos(angles), np.sin(angles)]))
    harness.ops.rows.apply_rope(RopeParams(2, DIM, ROTARY_DIM, interleaved, inverse), x, address)
    pairs = np.arange(ROTARY_DIM // 2)
    low, high = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    result = (heads[..., low] + 1j * heads[..., high]) * np.exp((-1j if inverse else 1j) * angles)
    heads[..., low], heads[..., high] = result.real, result.imag
    harness.check(x, heads.reshape(LENGTH, -1))


@pytest.mark.parametrize(("is_gated", "overlapped"), [(False, False), (True, False), (True, True)])
def test_pool_rows_pools_each_full_group(harness, is_gated, overlapped):
    size = DIM * (1 + overlapped)
    inputs, biases = make_float16_values(harness, LENGTH, 2 * size), harness.make_values(3, size)
    cache, x, y = RowCache(1, 0, 2 * size), harness.upload(inputs), harness.make_output(LENGTH, DIM)
    params = PoolingParams(3, overlapped, harness.bind(biases) if is_gated else None)
    for span in make_spans(harness):
        harness.ops.rows.store_rows(cache, x, span)
        harness.ops.rows.pool_rows(params, cache, span, y)

    def prepend_previous_group(groups, padding):
        previous = np.vstack([np.full((1, 3, DIM), padding), groups[:-1, :, :DIM]])
        return np.hstack([previous, groups[..., DIM:]]) if overlapped else groups

    values, gates = np.split(inputs.reshape(-1, 3, 2 * size), 2, -1)
    weights = softmax(prepend_previous_group((gates + biases) * is_gated, -np.inf), 1)
    expected = np.zeros((LENGTH, DIM))
    expected[2::3] = (prepend_previous_group(values, 0) * weights).sum(1)
    harness.check(y, expected)


@pytest.mark.parametrize(
    ("length", "tokens_per_row", "top_k", "program_count"),
    [(17, 4, 3, 1), (900, 1, 100, 1), (900, 1, 100, 20), (900, 1, 200, 132)],
)
def test_select_groups_finds_the_highest_scores(
    harness, length, tokens_per_row, top_k, program_count
):
    """Small integers give exact scores, with many ties."""
    set_multiprocessor_count(harness, program_count)
    shapes = (length, DIM), (3, 4, DIM), (3, 4)
    keys, queries, weights = (harness.make_values(*shape).round() for shape in shapes)
    cache, y = RowCache(1, 0, DIM, tokens_per_row), harness.make_output(3, top_k)
    span = harness.make_span(0, 3, length - 3, fill_caches(harness, length, (cache, keys)))
    tensors = harness.upload(queries.reshape(3, -1)), harness.upload(weights)
    harness.ops.rows.select_groups(cache, *tensors, span, y)
    for token, selected in enumerate(harness.read(y, np.int32)):
        groups = keys[tokens_per_row - 1 : length - 2 + token : tokens_per_row]
        scores = weights[token] @ np.maximum(queries[token] @ groups.T, 0)
        np.testing.assert_array_equal(
            np.sort(scores[np.unique(selected)]), np.sort(scores)[-top_k:]
        )


# Each has the parameters, the key's base and extra dimensions, and the grouped `tokens_per_row`.
ATTENTION_CASES = {
    "latent": (RowAttentionParams(20, 1, 512, 0, SCALE), 512, 64, 1),
    "compressed": (RowAttentionParams(4, 1, DIM, 0, SCALE, True, 5, False, 4, 0), DIM, 0, 4),
    "selected": (RowAttentionParams(4, 1, DIM, 0, SCALE, True, 5, False, 4, 9), DIM, 0, 4),
    "indexed": (RowAttentionParams(6, 2, 48, 96, SCALE, None, 0, True, 4, 9), 48, 0, 1),
}


def list_visible_rows(params, length, tokens_per_row, selected):
    """Return the tokens whose grouped rows a query sees, and those whose recent rows it sees."""
    size = params.group_tokens
    groups = selected if params.top_k else range(length // size if size else 0)
    offsets = range(tokens_per_row - 1, size, tokens_per_row)
    oldest = length // size * size if params.only_ungrouped else length - (params.window or length)
    return [group * size + offset for group in groups for offset in offsets], slice(oldest, length)


@pytest.mark.parametrize("program_count", [1, 6])
@pytest.mark.parametrize("name", ATTENTION_CASES)
def test_row_attention_matches_numpy(harness, name, program_count):
    set_multiprocessor_count(harness, program_count)
    (params, base_dim, extra_dim, tokens_per_row), length = ATTENTION_CASES[name], 77
    head_count, key_dim, value_dim = params.head_count, base_dim + extra_dim, params.value_dim
    width = params.kv_head_count * key_dim + params.value_offset
    recent, grouped = make_float16_values(harness, 2, length, width)
    caches = RowCache(1, 0, width), RowCache(1, GROUPED_OFFSET, width, tokens_per_row)
    contents = [*zip(caches, (recent, grouped), strict=True)][: 1 + bool(params.group_tokens)]
    span = harness.make_span(1, 2, length - 2, fill_caches(harness, length, *contents))
    queries, sinks = (
        make_float16_values(harness, 3, head_count, key_dim),
        harness.make_values(1, head_count),
    )
    base, extra = (harness.upload(x.reshape(3, -1)) for x in np.split(queries, [base_dim], -1))
    selected = harness.make_values(3, 19).argsort()[:, : params.top_k].astype(np.int32)
    indices = harness.upload(selected.view(np.float32)) if params.top_k else None
    params = params._replace(sinks=params.sinks and harness.bind(sinks))
    y = harness.make_output(3, head_count * value_dim)
    job = RowAttentionJob(params, base, extra if extra_dim else None, *caches, indices, y)
    harness.ops.rows.attend(job, span)

    expected = np.full((3, head_count, value_dim), np.nan)  # row 0 is not in the span
    for row, head in np.ndindex(2, head_count):
        visible = list_visible_rows(params, length - 1 + row, tokens_per_row, selected[1 + row])
        start = head // (head_count // params.kv_head_count) * key_dim
        cached = np.vstack([grouped[visible[0]], recent[visible[1]]])[:, start:]
        scores = SCALE * cached[:, :key_dim] @ queries[1 + row, head]
        weights = softmax(np.append(scores, sinks[0, head] if params.sinks else -np.inf))[:-1]
        expected[1 + row, head] = weights @ cached[:, params.value_offset :][:, :value_dim]
    harness.check(y, expected.reshape(3, -1), 3e-3)
