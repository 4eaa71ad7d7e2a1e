"""A kernel with no work, for measuring the cost of a launch."""

import triton


@triton.jit
def do_nothing():  # type: ignore[no-untyped-def]
    pass
