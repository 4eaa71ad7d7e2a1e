"""Random inputs for `Ops.attend`, with the result that NumPy computes from them."""

import numpy as np
from ops_harness import softmax

from flashstream.architecture import Rope
from flashstream.decoder.biases import PageAngles
from flashstream.decoder.rope import RotaryEmbedding
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.store.layouts import ceil_div

TOLERANCES = {16: 4e-3, 8: 0.04}
ROPE = {"rope_type": "default", "rope_theta": 10000.0, "attention_factor": 1.1}


class AttentionCase:
    """`vectors` are arrays for the handles of `params`. `qkv` is [token, head, dimension]."""

    def __init__(self, harness, params, length, **vectors):
        self.harness, self.length, self._vectors = harness, length, vectors
        self.params = params._replace(**{k: harness.bind(v.ravel()) for k, v in vectors.items()})
        head_count = params.head_count + 2 * params.kv_head_count
        self.qkv = harness.make_values(length, head_count, params.head_dim)
        self.qkv += vectors.get("qkv_bias", 0)
        self.block_table = harness.make_block_table(ceil_div(length, PAGE_TOKENS))
        self._angles = np.zeros((length, 0), np.float32)
        if params.rotary_dim:
            rotary = RotaryEmbedding(Rope(params.rotary_dim, ROPE))
            self._angles = rotary.compute_cos_sin(np.arange(length), 0)
            self._page_angles = angles = PageAngles(rotary)
            angles.extend_to(length, 0)
            self.params = self.params._replace(
                bias_angles=angles.address, bias_frequencies=angles.frequencies_address
            )

    def _prepare_heads(self, heads, norm_name, is_rotated):
        if (weights := self._vectors.get(norm_name)) is not None:
            mean_squares = (heads**2).mean(-1, keepdims=True)
            heads = weights * heads / np.sqrt(mean_squares + self.params.norm_epsilon)
        if not is_rotated:
            return heads
        cosines, sines = np.split(self._angles[:, None], 2, -1)
        low, high, rest = np.split(heads, [cosines.shape[-1], self.params.rotary_dim], -1)
        return np.dstack([low * cosines - high * sines, high * cosines + low * sines, rest])

    def compute_expected(self):
        params, positions = self.params, np.arange(self.length)
        bounds = [params.head_count, params.head_count + params.kv_head_count]
        parts = np.split(self.qkv.astype(np.float64), bounds, 1)
        norm_names = "query_norm", "key_norm", "value_norm"
        queries, keys, values = (
            heads.repeat(params.head_count // heads.shape[1], 1).swapaxes(0, 1)
            for heads in map(self._prepare_heads, parts, norm_names, (True, True, False))
        )
        ages = positions[:, None] - positions
        is_visible = (ages >= 0) & (ages < (params.window or self.length))
        scores = np.where(is_visible, params.scale * queries @ keys.mT, -np.inf)
        sinks = self._vectors.get("sinks", np.full(params.head_count, -np.inf))
        weights = softmax(np.dstack([scores, sinks[:, None].repeat(self.length, 1)]))[..., :-1]
        return (weights @ values).swapaxes(0, 1).reshape(self.length, -1)

    def run(self, ends, start=0, **changes):
        """Return the outputs of consecutive spans from `start` to each of `ends`."""
        harness, params = self.harness, self.params._replace(**changes)
        heads = self.qkv if params.writes_kv else self.qkv[:, : params.head_count]
        x = harness.upload(heads[start : ends[-1]].reshape(ends[-1] - start, -1))
        y = harness.make_output(x.row_count, params.head_count * params.head_dim)
        angles = harness.upload_array(self._angles[start:])
        for position, end in zip([start, *ends], ends, strict=False):
            span = harness.make_span(position - start, end - position, position, self.block_table)
            if span.min_row_count == end - position:  # a graph of one token has tight bounds
                span = span._replace(max_row_count=1)
            harness.ops.attend(params, x, angles, span, y)
        return harness.read(y)

    def check(self, ends, start=0, **changes):
        actual, tolerance = self.run(ends, start, **changes), TOLERANCES[self.params.kv_bits]
        expected = self.compute_expected()[start : ends[-1]]
        np.testing.assert_allclose(actual, expected, tolerance, tolerance)
        return actual
