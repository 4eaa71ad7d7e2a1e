import numpy as np
import pytest

from flashstream.store.encode import decode_rows
from flashstream.store.encodings import ENCODINGS
from flashstream.store.layouts import Matrix
from flashstream.store.random_blocks import make_random_blocks


@pytest.mark.parametrize(
    "encoding", [name for name, descriptor in ENCODINGS.items() if descriptor.block_format]
)
@pytest.mark.parametrize("rms", [0.02, 1.0])
def test_random_weights_have_the_requested_rms_and_zero_mean(encoding, rms):
    matrix = Matrix(encoding, 64, 600, 1)
    plain = make_random_blocks(matrix.block_format, 64, 600, np.random.default_rng(0), rms)
    assert plain.shape == (64, matrix.vector_bytes)
    weights = decode_rows(plain, matrix)
    assert np.sqrt(np.square(weights).mean()) == pytest.approx(rms, rel=0.15)
    assert abs(weights.mean()) < 0.1 * rms
