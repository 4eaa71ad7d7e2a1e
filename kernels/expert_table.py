"""The memory layout of an `ExpertCache`, which its Python class and its kernels share.

A list is an int64 array with its length first.
"""

from typing import NamedTuple

import numpy as np

from flashstream.kernels.records import create_record_type

# An expert's `load_state`. From `UP_LOADED` on, its gate and up matmul can run.
NOT_LOADED, LOADING, UP_LOADED, LOADED = range(4)

# An expert's `in_use`: the running layer has computed it, or has selected it and still needs it.
UNUSED, USED, NEEDED = range(3)
# An allocation may evict experts up to one of those levels, or with this one, none.
NO_EVICTION = -1

# Values of `expert_of` for a slot that holds no expert: it is empty, or holds a dense block.
EMPTY, NON_EXPERT = -1, -2

# Use counts decay with each token. The slow count tracks the topic, and the fast count tracks the
# last few tokens.
SLOW_DECAY, FAST_DECAY, FAST_WEIGHT = 0.995, 0.8, 20.0


EXPERT_RECORD = create_record_type(
    slot="i4",  # -1 if it has none
    score="f4",  # the lowest is evicted first
    slow_count="f4",
    fast_count="f4",
    usage_count="f4",  # the undecayed sum, over passes, of its uses per token
    probability="f4",  # that its layer's next lookup selects it
    load_state="u1",
    computed_state="u1",  # the `load_state` up to which this batch has computed it
    in_use="u1",
    is_busy="u1",  # a read or a checksum uses its slot
    is_partial="u1",  # it has a slot, and bytes that are not yet requested
    is_prefetched="u1",  # it was read for a prediction, and has not been selected since
    is_redundant="u1",  # another tier has a copy, so it is evicted first
)

# Slots start..end have one size. The other fields save `allocate_slot` from scanning them all.
POOL_RECORD = create_record_type(
    "slot_bytes", "start", "end", "first_empty", "cursor", "cursor_end"
)

LAYER_RECORD = create_record_type(
    "cache",  # the address of the `CACHE_RECORD`
    "index",
    "first_expert",  # its ID
    "expert_count",
    "records",
    "previous_records",  # those of the layers that may run just before this one
    "previous_count",
    "predicted",
    "use_count",  # each lookup adds the number of distinct experts that it selects
    "miss_count",  # and the number of those that are missing or were prefetched
)

CACHE_RECORD = create_record_type(
    "lock",  # guards the slots, `in_use`, the predictions and `demanded`
    "pool_count",
    "pools",
    "records",
    "expert_of",
    "pin_count",
    "candidates",  # int64 [slot]: each pool's next victims
    "candidate_keys",
    "layers",
    "main_layer_count",  # later layers do not run in every pass
    "current_layer",  # that of the last lookup
    "missing",
    "eviction_count",
    # The rest is shared with a `ReadQueue`.
    "demanded",  # a list of the IDs of the experts that kernels are waiting for
    "demands_on_lookup",  # whether a lookup demands its missing experts
    "has_new_requests",
    "progress_count",  # increases whenever more of an expert is usable
    "awaited_count",  # `progress_count` when a wait last found nothing to compute
    "is_waiting",
    "has_pending_experts",  # the running layer has experts that are not yet listed as ready
    "verification_end",  # the number of checksums queued so far
    "required_verifications",  # and how many of them may be of experts that were used
    min_probability="f4",  # for a predicted expert to be read, and protected from eviction
)


class ExpertCacheTable(NamedTuple):
    """One layer's view of an `ExpertCache`. Its lists count experts from the layer's start."""

    address: int  # of its `LAYER_RECORD`
    records: np.ndarray  # `EXPERT_RECORD` [expert]
    missing: np.ndarray  # a list of the selected experts that are not `LOADED`
    predicted: np.ndarray  # a list of the experts to prefetch, the most probable first
    cache: np.ndarray  # `CACHE_RECORD` [1]
