"""Triton functions that all FFN kernels share: reading `entries.py`'s table, and activating."""

# Triton reads annotations as its own types, so these functions have only Triton's.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from flashstream.kernels.cuda.ffn import entries as entry_format
from flashstream.kernels.cuda.matmul.words import gather_words
from flashstream.kernels.cuda.pointwise.activations import apply_activation
from flashstream.kernels.cuda.runtime.pointers import to_pointer

EMPTY_FLAG = tl.constexpr(entry_format.EMPTY_FLAG)
OFFSET_UNIT = tl.constexpr(entry_format.OFFSET_UNIT)


@triton.jit
def load_chunks(entries, slot, arena):
    """Return the address of each slot's chunk."""
    return arena + tl.load(to_pointer(entries, tl.int32) + 2 * slot + 1).to(tl.int64) * OFFSET_UNIT


@triton.jit
def load_scale_chunks(entries, slot, arena, scale_table, FORMAT: tl.constexpr):
    """Return each slot's chunk of the side table, and its neuron."""
    # With `tl.load`, Triton 3.6 fails to give these values the layouts of all of their uses.
    neurons = gather_words(entries + 8 * slot) & EMPTY_FLAG - 1
    offsets = gather_words(scale_table + neurons // FORMAT.block_weights * 4)
    return arena + offsets.to(tl.int64) * OFFSET_UNIT, neurons


@triton.jit
def activate_slots(
    gate, up, entries, slot, biases, has_mask, masks, NAME: tl.constexpr, BOUND: tl.constexpr
):
    """Return float32 [token, slot]. `up` may be None and `biases` 0. `masks` has row addresses."""
    words = gather_words(entries + 8 * slot)
    neurons, is_used = words & EMPTY_FLAG - 1, words < EMPTY_FLAG
    factors = tl.full(gate.shape, 1, tl.float32) if up is None else up
    if biases != 0:
        neuron_biases = to_pointer(biases, tl.float32) + neurons[None, :] * (1 if up is None else 2)
        gate += tl.load(neuron_biases)
        if up is not None:
            factors += tl.load(neuron_biases + 1)
    values = tl.where(is_used[None, :], apply_activation(gate, factors, NAME, BOUND), 0.0)
    if has_mask:
        is_selected = tl.load(to_pointer(masks, tl.uint8)[:, None] + neurons[None, :]) != 0
        values = tl.where(is_selected, values, 0.0)
    return values
