"""The conformance suite: each operator of `Ops`, on each backend, against NumPy."""

import pytest
from ops_harness import load_library, open_harness


@pytest.fixture(scope="session")
def conformance_library():
    return load_library()


@pytest.fixture(params=["cpu", "cuda"])
def harness(request, conformance_library):
    with open_harness(request.param, conformance_library) as harness:
        yield harness
