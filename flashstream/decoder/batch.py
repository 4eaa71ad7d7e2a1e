"""A batch: its shape and buffers, which a graph captures, and its metadata, which varies."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flashstream.decoder.graph import PassGraph
from flashstream.decoder.probe import Probe
from flashstream.decoder.spans import Span, SpanHistory
from flashstream.kernels.device import Device
from flashstream.kernels.span_table import SpanRecord, SpanSlot
from flashstream.planning.workspace import Workspace

_SOURCE_STATE = SpanRecord._fields.index("source_state")


class BatchMetadata:
    """All that differs between two batches of one shape. It is filled once per pass.

    Kernels read `span_table` by address, so it is never reallocated. The host reads the rest: it
    looks up embeddings and computes RoPE angles into the workspace before the first layer.
    """

    def __init__(self, max_span_count: int) -> None:
        self.span_table = np.zeros((max_span_count, len(SpanRecord._fields)), np.int64)
        self.spans: Sequence[Span] = ()
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.histories: Sequence[SpanHistory] = ()  # by span, if the model reads earlier tokens
        self._state_rows: list[array[int]] = []  # the span table points into these

    def fill(self, spans: Sequence[Span], scratch_state: int) -> None:
        self.spans, self.tokens, self.positions = spans, [], []
        for index, (kv, start, tokens, _) in enumerate(spans):
            table = kv.block_table.ctypes.data, kv.block_table.strides[0]
            self.span_table[index] = SpanRecord(
                len(tokens), len(self.tokens), start, *table, kv.uses_long_rope, scratch_state
            )
            self.tokens.extend(tokens)
            self.positions.extend(range(start, start + len(tokens)))

    def assign_states(self) -> None:
        """Advance each sequence's recurrent state, and record its source and target."""
        self._state_rows, branch, end_row = [], array("q"), 0
        for index, (kv, start, tokens, is_speculative) in enumerate(self.spans):
            end, end_row = start + len(tokens), end_row + len(tokens)
            rows = array("q", range(end_row - len(tokens), end_row))
            if is_speculative:  # run again from the last kept state, through the span's ancestors
                root, is_last = max(kv.states), index == len(self.spans) - 1
                rows = branch = branch[: start - root] + rows
                target = kv.allocate_speculative_state(end) if is_last else 0
                states = kv.states[root], target
            else:
                states = kv.advance_state(start, end)
            self._state_rows.append(rows)
            self.span_table[index, _SOURCE_STATE:] = *states, *rows.buffer_info()

    def get_slots(self, address: int, is_captured: bool) -> list[SpanSlot]:
        """If `is_captured`, the bounds cover every batch with as many tokens and spans."""
        stride = self.span_table.strides[0]
        bounds = [(len(span.tokens), len(span.tokens)) for span in self.spans]
        if is_captured and len(bounds) > 1:
            bounds = [(1, len(self.tokens) - len(bounds) + 1)] * len(bounds)
        return [SpanSlot(address + index * stride, *rows) for index, rows in enumerate(bounds)]


@dataclass(slots=True)
class Batch:
    """The tokens that go through a layer together: all of a pass's, unless it is layer-major.

    A graph's key determines every field but `metadata`, whose contents change between replays.
    """

    metadata: BatchMetadata
    workspace: Workspace
    probe: Probe
    graph: PassGraph
    span_slots: Sequence[SpanSlot] = ()  # set by `publish_spans`
    final_row_count: int = 0  # the last rows, which continue after the last stateful layer
    tail: "Batch | None" = None  # only those rows, where that saves time
    predicts_experts: bool = False  # whether routers also run early, to prefetch experts
    all_dense_resident: bool = False


def include_tail(batches: Sequence[Batch]) -> list[Batch]:
    """Return a pass's `batches`, and any tail of the last."""
    return [*batches, *filter(None, [batches[-1].tail])]


def publish_spans(device: Device, batches: Sequence[Batch], is_captured: bool) -> None:
    """Give the completed span tables of all of a pass's `batches` to `device`."""
    batches = include_tail(batches)
    tables = [batch.metadata.span_table[: len(batch.metadata.spans)] for batch in batches]
    pool_count = len(batches[0].metadata.spans[0].kv.block_table)
    for batch, address in zip(batches, device.publish_spans(tables, pool_count), strict=True):
        batch.span_slots = batch.metadata.get_slots(address, is_captured)
