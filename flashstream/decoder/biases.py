"""The RoPE angles with which kernels recompute the key biases that an 8-bit KV cache omits.

Some key biases are a hundred times the rest of the key, and would set the scale for all of it.
They are the same for every token except for RoPE, so the kernels recompute their contribution.
"""

import numpy as np

from flashstream.decoder.rope import RotaryEmbedding
from flashstream.store.buffers import PAGE_TOKENS


class PageAngles:
    """A token's rotation, as that of its page's first position and then that of its slot.

    `address` points to int64 [uses_long_rope, 2]: the addresses of the slots' float32
    [cosines then sines, slot], and of the pages' float32 [page, cosines then sines].

    A GPU computes the angles from the float64 values at `frequencies_address`: the factor on
    cosines and sines, and then the radians per token as [uses_long_rope, pair].
    """

    def __init__(self, rotary: RotaryEmbedding) -> None:
        slots = [rotary.compute_cos_sin(np.arange(PAGE_TOKENS), is_long) for is_long in (0, 1)]
        self._rotary, self._pages = rotary, [angles[:1] for angles in slots]
        self._slots = [(angles.T / np.float32(rotary.scale)).copy() for angles in slots]
        arrays = zip(self._slots, self._pages, strict=True)
        self._table = np.array([[array.ctypes.data for array in pair] for pair in arrays], np.int64)
        self._frequencies = np.append(rotary.scale, rotary.frequencies)
        self.address = self._table.ctypes.data
        self.frequencies_address = self._frequencies.ctypes.data

    def extend_to(self, token_count: int, is_long: int) -> None:
        """Cover `token_count` positions. No launch that reads the angles may be queued."""
        while (count := len(self._pages[is_long])) * PAGE_TOKENS < token_count:
            added = self._rotary.compute_cos_sin(np.arange(count, 2 * count) * PAGE_TOKENS, is_long)
            self._pages[is_long] = np.concatenate([self._pages[is_long], added])
        self._table[is_long, 1] = self._pages[is_long].ctypes.data
