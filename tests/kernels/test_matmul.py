from contextlib import closing

import matmul_checks
import numpy as np
import pytest
from matmul_checks import make_layout, run_matmul

from flashstream.kernels.cpu.device import CpuDevice
from flashstream.store import encode
from flashstream.store.encodings import ENCODINGS

# A new descriptor is tested with no change here.
WEIGHT_ENCODINGS = [name for name, encoding in ENCODINGS.items() if encoding.has_weights]
GROUP_COUNT = 4  # each group is one run of the compiler, and workers can compile groups in parallel


@pytest.mark.parametrize("group", range(GROUP_COUNT))
def test_matmul_matches_the_decoded_weights(group):
    encodings = WEIGHT_ENCODINGS[group::GROUP_COUNT]
    library = matmul_checks.load_library(encodings)
    for encoding in encodings:
        for seed in range(4):
            print(encoding, seed)
            matmul_checks.check_encoding(library, encoding, seed)


@pytest.mark.parametrize("form", ["bands", "columns"])
def test_batched_matmul_matches_single_tokens_exactly(form):
    random, layout = np.random.default_rng(0), make_layout("q8", form, 150, 700)
    weights = matmul_checks.make_random_blocks(layout.block_format, 150, 700, random, 1.0)
    values = random.normal(size=(600, 700)).astype("f")
    with closing(CpuDevice(matmul_checks.load_library(["q8"]), 3)) as device:
        batched, _ = run_matmul(device, weights, layout, form, values)
        for token in (0, 255, 256, 599):
            single, _ = run_matmul(device, weights, layout, form, values[token : token + 1])
            np.testing.assert_array_equal(single[0], batched[token])


@pytest.mark.parametrize(
    ("encoding", "error"), [("q8", 0.006), ("q6", 0.024), ("q4", 0.085), ("q2", 0.36)]
)
def test_quantization_error_is_bounded(encoding, error):
    weights = np.random.default_rng(0).normal(size=(48, 300)).astype("f")
    layout = make_layout(encoding, "bands", *weights.shape)
    decoded = encode.decode_rows(encode.encode_rows(weights, layout), layout)
    assert np.linalg.norm(decoded - weights) < error * np.linalg.norm(weights)


def test_copy_only_encoding_rejects_floats():
    with pytest.raises(ValueError, match="cannot be quantised to Q4_K"):
        encode.encode_rows(np.ones((1, 256), "f"), make_layout("Q4_K", "plain", 1, 256))
