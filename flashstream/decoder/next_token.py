"""Prefetches the next token's first experts while the head computes, when the disk would be idle.

A BPE vocabulary is roughly in order of frequency, so the highest logit among the head's first rows
is usually the next token. That draft token's embedding gives a prediction for the first layers.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from flashstream.decoder.acceptance import AcceptanceEstimator
from flashstream.decoder.batch import Batch, BatchMetadata
from flashstream.decoder.executor import Executor
from flashstream.decoder.expert_predictor import ExpertPredictor
from flashstream.decoder.graph import HostStep
from flashstream.decoder.inputs import embed_draft_token
from flashstream.store.buffers import Tensor
from flashstream.streaming.weights import BoundTable

# For each draft, as fractions of the head's rows: those that it is chosen from, and those that are
# queued by then. The workers compute the difference while the host reads the draft's embedding.
DRAFT_STAGES = (1 / 12, 1 / 8), (1 / 3, 5 / 12)
MARGIN_RANK = 10  # a draft's margin is its logit minus the logit of this rank
MARGIN_SCALE = 6.0  # the margin that gives a confidence of 1 - 1 / e
MIN_PROBABILITY_CHANGE = 0.2  # for a later stage to predict from the same token again


class Draft(NamedTuple):
    position: int
    token: int
    confidence: float  # from 0 to 1, before calibration


def _compute_confidence(logits: np.ndarray, logit_scale: float) -> float:
    rank = min(MARGIN_RANK, len(logits))
    top_logits = np.partition(logits, -rank)[-rank:]
    margin = (float(top_logits.max()) - float(top_logits[0])) * logit_scale
    return -math.expm1(-margin / MARGIN_SCALE) if margin > 0 else 0.0  # also 0 for NaN


def draft_next_token(metadata: BatchMetadata, logits: np.ndarray, logit_scale: float) -> Draft:
    """Return the most confident draft of any sequence's next token.

    `logits` is [row, token], for the batch's last rows and the vocabulary's first tokens. In a tree
    of speculative rows, the draft continues the path that those logits accept.
    """
    spans = [span for span in metadata.spans for _ in span.tokens][-len(logits) :]
    positions, tokens = metadata.positions[-len(logits) :], metadata.tokens[-len(logits) :]
    leaf_of = dict[int, int]()  # each sequence's last accepted row
    latest_rows = dict[tuple[int, int], int]()  # by sequence and position
    for row, (span, position, token) in enumerate(zip(spans, positions, tokens, strict=True)):
        sequence = id(span.kv)
        parent = latest_rows.get((sequence, position - 1), -1)
        latest_rows[sequence, position] = row
        is_candidate = parent == leaf_of.get(sequence)
        if not span.is_speculative or (is_candidate and logits[parent].argmax() == token):
            leaf_of[sequence] = row
    rows = leaf_of.values() or [len(logits) - 1]
    confidence, row = max((_compute_confidence(logits[row], logit_scale), row) for row in rows)
    return Draft(positions[row] + 1, int(logits[row].argmax()), confidence)


class NextTokenPrefetcher:
    def __init__(self, executor: Executor, predictor: ExpertPredictor) -> None:
        self._executor, self._predictor = executor, predictor
        self._estimators = [AcceptanceEstimator() for _ in DRAFT_STAGES]
        self._drafts: list[Draft] = []  # of the latest pass, by stage
        self._probability = np.zeros(1, np.float32)  # of the draft that was last predicted from

    def _record_outcomes(self, metadata: BatchMetadata) -> None:
        """Count each draft of the previous pass as accepted if this pass has its token."""
        inputs = set(zip(metadata.positions, metadata.tokens, strict=True))
        for estimator, draft in zip(self._estimators, self._drafts, strict=False):
            estimator.record_outcome(draft.confidence, (draft.position, draft.token) in inputs)
        self._drafts = []

    def _prefetch_draft(self, batch: Batch, stage: int, y: Tensor, predict: HostStep) -> None:
        """Draft a token from the logits `y`, and `predict` from it unless that changes little."""
        executor = self._executor
        if not stage:
            self._record_outcomes(batch.metadata)
        values = executor.device.get_host_view(y.address, y.row_count * y.stride).view(np.float32)
        logits = values.reshape(y.row_count, -1)[:, : y.width]
        draft = draft_next_token(batch.metadata, logits, executor.model.logit_scale)
        probability = self._estimators[stage].estimate_probability(draft.confidence)
        is_same_token = stage and draft[:2] == self._drafts[-1][:2]
        self._drafts.append(draft)
        if is_same_token and abs(probability - self._probability[0]) < MIN_PROBABILITY_CHANGE:
            return
        self._probability[0] = probability
        embed_draft_token(executor, batch, draft.token, batch.workspace.draft_embedding)
        predict()

    def run_head(self, batch: Batch, table: BoundTable, x: Tensor) -> None:
        """As `Executor.linear` into the logits, for a resident `table`, with a step per draft."""
        executor, workspace, graph = self._executor, batch.workspace, batch.graph
        matrix, logits = table.matrices["rows"], workspace.logits.slice_rows(0, x.row_count)
        chunk_rows, width = matrix.layout.vectors_per_chunk, matrix.layout.vector_count
        for _ in executor.weights.stream_chunk_ranges(table):  # only records the table's use
            pass
        arguments = batch, workspace.draft_embedding, self._probability.ctypes.data
        predict = graph.capture_subgraph(partial(self._predictor.predict_next_token, *arguments))
        start = 0

        def compute_rows_to(packed: Tensor, fraction: float) -> int:
            nonlocal start
            end = min(math.ceil(fraction * table.table.chunk_count) * chunk_rows, width)
            if start < end:
                executor.ops.matmul(matrix, packed, logits, start, end)
            start = end
            return end

        # Each part packs `x` again, as a prediction overwrites `workspace.packed`.
        pack_input = partial(executor.ops.pack_input, x, matrix, workspace.packed)
        for stage, (draft_fraction, queued_fraction) in enumerate(DRAFT_STAGES):
            packed = pack_input()
            y = logits.slice_columns(0, compute_rows_to(packed, draft_fraction))
            event = graph.record_event()
            compute_rows_to(packed, queued_fraction)
            step = partial(self._prefetch_draft, batch, stage, y, predict)
            graph.run_on_host_if(None, event, step)
        compute_rows_to(pack_input(), 1)


def create_next_token_prefetcher(
    executor: Executor, predictor: ExpertPredictor | None
) -> NextTokenPrefetcher | None:
    if predictor and predictor.can_predict_next_token:
        return NextTokenPrefetcher(executor, predictor)
    return None
