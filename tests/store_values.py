"""Decode a store's weights, to compare them with their source."""

import numpy as np

from flashstream.store import encode
from flashstream.store.manifest import read_manifest
from flashstream.store.shard import Shard


def read_stored_matrices(store, name):
    """Return each matrix of the table `name`, as [output, input]."""
    entries = read_manifest(store)["weights"].entries
    table, matrices = entries[name].table, {}
    chunks = np.vstack(list(Shard(store, entries[name]).iter_batches()))
    for key, matrix in table.matrices.items():
        vectors = chunks[:, matrix.offset : matrix.end].reshape(-1, matrix.vector_bytes)
        if matrix.by_columns:
            side = table.side_scales
            scales = side and np.vstack(list(Shard(store, entries[side.name]).iter_batches()))
            matrices[key] = encode.decode_columns(vectors, scales, matrix).T
        else:
            matrices[key] = encode.decode_rows(vectors, matrix)[: matrix.vector_count]
    return matrices
