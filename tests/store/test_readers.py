import numpy as np
import pytest
import tiny
from drive_harness import PLATFORMS, simulate_platform

import flashstream


@pytest.mark.parametrize("platform", PLATFORMS)
def test_every_reader_streams_the_same_logits(platform, store, monkeypatch):
    simulate_platform(monkeypatch, platform)
    tokens, directory = tiny.make_tokens(20), store("granitemoe")
    expected = flashstream.load(directory).logits(tokens)
    np.testing.assert_array_equal(tiny.load_streamed(directory, 0.2).logits(tokens), expected)
