"""The state of expert prediction, which Python allocates and the kernels update.

An estimator predicts one mixture layer from one depth: the number of mixture layers between the
hidden state that it reads and that layer. At depth 0, only the layer's own mixer lies between.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flashstream.kernels.expert_table import ExpertCacheTable
from flashstream.kernels.records import create_record_type
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import LANES, round_up

CANDIDATES_PER_SELECTED = 6  # only this many times `top_k` experts get a probability
ROW_ALIGNMENT = 64
TASK_EXPERTS = 32  # per task of `compute_early_logits`

# The weights of a linear correction to an early score, and the variance of the remaining error.
CORRECTION_RECORD = create_record_type(
    slow_weight="f4", fast_weight="f4", deviation_weight="f4", variance="f4", sample_count="f4"
)
INITIAL_CORRECTION = 0.5, 0.2, 0.0, 0.1, 0.0

# A missing expert's probability is sigmoid(slope * margin + intercept). Each depth has one record.
CALIBRATION_RECORD = create_record_type(slope="f4", intercept="f4")
INITIAL_CALIBRATION = 1.3, -0.4

# Moving averages of the error in an expert's early score.
ERROR_RECORD = create_record_type(slow="f4", fast="f4")

CANDIDATE_RECORD = create_record_type(
    expert="i4",
    is_missing="i4",
    score="f4",  # before the correction
    deviation="f4",  # of `score` from the expert's mean score
    corrected_score="f4",
    margin="f4",  # over the score that it must exceed, in standard deviations of the error
)

ESTIMATOR_RECORD = create_record_type(
    "expert_count",
    "top_k",
    "router_params",  # the address of its `RouterParams`, from `PredictionOps.bind_router`
    "cache_layer",  # `ExpertCacheTable.address`
    "expert_records",
    "levels",  # int8 [expert, hidden]: a copy of the router, with rows padded to `ROW_ALIGNMENT`
    "column_scales",  # float32 [hidden], which include the weights of the router's norm
    "logit_bias",  # 0, or float32 [expert]
    "mean_scores",  # float32 [expert]: a moving average, which a layer's estimators share
    "errors",  # `ERROR_RECORD` [expert]
    "correction",
    "calibration",
    "candidates",  # `CANDIDATE_RECORD`s, for the last token of the latest prediction
    "candidate_count",
    "max_candidates",
    "is_pending",  # the layer has not routed since that prediction
)


class PredictedLayer(NamedTuple):
    top_k: int
    cache_table: ExpertCacheTable


class PredictionJob(NamedTuple):
    """A prediction for consecutive layers, each at one more depth than the one before."""

    estimators: int  # the address of the first layer's estimator
    estimator_stride: int
    layer_count: int
    token_count: int
    max_candidates: int
    logits: Tensor  # [layer * token, expert]; the probabilities overwrite them
    refined_count: int = 0  # the first layers, which consider only the next depth's candidates
    is_speculative: bool = False  # no routing follows, so nothing is learned from it
    weights: int = 0  # 0, or the address of float32 [token] factors on the probabilities


class PredictionTable:
    """Owns the estimators of `layers`, at depths 0 to `depth_count` - 1."""

    def __init__(self, layers: Sequence[PredictedLayer], depth_count: int) -> None:
        shape = len(layers), depth_count
        width = round_up(
            max((len(layer.cache_table.records) for layer in layers), default=1), LANES
        )
        max_candidates = min(
            CANDIDATES_PER_SELECTED * max((layer.top_k for layer in layers), default=1), width
        )
        learned = np.zeros(
            (),
            [
                ("mean_scores", "f4", (len(layers), 1, width)),
                ("errors", ERROR_RECORD, (*shape, width)),
                ("correction", CORRECTION_RECORD, shape),
                ("calibration", CALIBRATION_RECORD, (1, depth_count)),
            ],
        )
        learned["correction"], learned["calibration"] = INITIAL_CORRECTION, INITIAL_CALIBRATION
        self.parameters = learned.reshape(1).view(np.float32)  # all that is learned
        self.calibrations = learned["calibration"][0]  # by depth
        self.candidates = np.zeros((*shape, max_candidates), CANDIDATE_RECORD)
        self.estimators = estimators = np.zeros(shape, ESTIMATOR_RECORD)
        for name in learned.dtype.names or ():
            estimators[name] = _get_addresses(learned[name])
        estimators["candidates"] = _get_addresses(self.candidates)
        for row, (top_k, table) in zip(estimators, layers, strict=True):
            row["expert_count"], row["top_k"] = len(table.records), top_k
            row["max_candidates"] = min(CANDIDATES_PER_SELECTED * top_k, len(table.records))
            row["cache_layer"], row["expert_records"] = table.address, table.records.ctypes.data

    def create_job(
        self, index: int, depth: int, logits: Tensor, layer_count: int = 1
    ) -> PredictionJob:
        """Return a job whose first layer is `layers[index]`, at `depth`."""
        address = self.estimators[index, depth:].ctypes.data
        token_count = logits.row_count // layer_count
        counts = layer_count, token_count, self.candidates.shape[2]
        return PredictionJob(address, sum(self.estimators.strides), *counts, logits)


def _get_addresses(array: np.ndarray) -> np.ndarray:
    """Return the address of each `array[layer, depth]`."""
    layers, depths = np.indices(array.shape[:2], np.int64)
    return np.asarray(array.ctypes.data + layers * array.strides[0] + depths * array.strides[1])
