"""Random matrices in any encoding, bound to a harness's device."""

from dataclasses import replace

import numpy as np
from random_vectors import decode_vectors, make_random_vectors

from flashstream.kernels.ops import Placement
from flashstream.store.layouts import BlockOrder, Matrix
from flashstream.store.roles import TableKey, TableRole
from flashstream.store.writer import pack_table


def make_layout(encoding, row_count, length, rows_per_chunk, **fields):
    order = BlockOrder.select(encoding, rows_per_chunk)
    return replace(Matrix(encoding, row_count, length, rows_per_chunk, order=order), **fields)


def bind_random(harness, vram_chunk_count=None, **layouts):
    """Return the handles of one table of random weights, and each one's float32 values."""
    random, parts, values = np.random.default_rng(0), {}, {}
    for name, layout in layouts.items():
        parts[name] = layout, make_random_vectors(name, layout, random)[0]
        values[name] = decode_vectors(parts[name][1], None, layout)
    table, chunks = pack_table(TableKey(TableRole.FFN, 0), parts)
    addresses = table.chunk_bytes * np.arange(table.chunk_count)
    in_vram = np.arange(table.chunk_count) < (vram_chunk_count or table.chunk_count)
    addresses += np.where(in_vram, *(harness.store_weights(chunks, ram) for ram in (False, True)))
    placement = Placement(addresses, chunk_bytes=table.chunk_bytes)
    handles = {name: harness.ops.bind_matrix(m, placement) for name, m in table.matrices.items()}
    return handles, values
