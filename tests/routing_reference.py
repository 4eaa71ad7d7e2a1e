"""Allocate `Routes` on any backend, and compare them with NumPy."""

import numpy as np

from flashstream.store.buffers import Routes


def allocate_routes(harness, token_count, top_k, expert_count):
    nbytes = 8 * (1 + max(token_count * top_k, expert_count))
    return Routes(top_k, *(harness.allocate(nbytes) for _ in Routes._fields[1:]))


def read_array(harness, address, *shape, dtype="i8", read_bytes=None):
    nbytes = np.dtype(dtype).itemsize * int(np.prod(shape))
    data = (read_bytes or harness.device.read_bytes)(address, nbytes)
    return data.view(dtype).reshape(shape).copy()


def check_routes(harness, routes, experts, weights, expert_count, read_bytes=None):
    """`experts` and `weights` are the expected [token, rank]. Rows are a stable sort by expert."""

    def read(address, count, dtype="i8"):
        return read_array(harness, address, count, dtype=dtype, read_bytes=read_bytes)

    order, count = np.argsort(experts, None, kind="stable"), experts.size
    offsets = np.searchsorted(experts.ravel()[order], np.arange(expert_count + 1))
    np.testing.assert_array_equal(read(routes.expert_indices, count), experts.ravel())
    np.testing.assert_allclose(read(routes.weights, count, "f4"), weights.ravel(), 2e-5)
    np.testing.assert_array_equal(read(routes.row_indices, count), np.argsort(order))
    np.testing.assert_array_equal(read(routes.token_indices, count), order // routes.top_k)
    np.testing.assert_array_equal(read(routes.expert_offsets, expert_count + 1), offsets)
