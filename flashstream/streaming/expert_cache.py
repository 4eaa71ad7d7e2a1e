"""The state of one tier's expert cache, in arrays that compiled code searches and updates."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from flashstream.kernels import expert_table as layout
from flashstream.kernels.expert_table import EMPTY, LOADING, NEEDED, UNUSED, ExpertCacheTable
from flashstream.kernels.records import bind_function, set_fields


class ExpertCache:
    """Maps experts to slots, and chooses which to evict. It has no addresses and does no I/O.

    Experts are numbered consecutively over all layers, and slots over all pools. A pool's slots
    have one size. The state is these arrays, which callers only read:

    - `slot_of`, int32 [expert]: its slot, or -1.
    - `expert_of`, int32 [slot]: its expert, `EMPTY` or `NON_EXPERT`.
    - `load_state`, uint8 [expert]: from `NOT_LOADED` to `LOADED`.
    - `pin_count`, uint8 [slot]: a pinned slot is never reallocated.
    - `score`, float32 [expert]: the lowest is evicted first.

    The lookup kernels and any `ReadQueue` write them from the pool's threads, under a lock that
    these methods take too. Only the thread that runs the model pins slots.
    """

    def __init__(
        self,
        kernels: Mapping[str, int],
        expert_counts: Sequence[int],
        pools: Sequence[tuple[int, int]],
        main_layer_count: int = 1,
    ) -> None:
        """Create an empty cache for layers of `expert_counts` experts.

        `kernels` gives the addresses of compiled functions. `pools` gives each pool's slot size in
        bytes and its capacity, in the order in which they are tried. Layers after the first
        `main_layer_count` do not run in every pass.
        """
        self.records = records = np.zeros(sum(expert_counts), layout.EXPERT_RECORD)
        self.slot_of, self.score = records["slot"], records["score"]
        self.load_state, self.slot_of[:] = records["load_state"], -1
        *starts, slot_count = accumulate((capacity for _, capacity in pools), initial=0)
        self.pools = [*map(range, starts, [*starts[1:], slot_count])]  # each one's usable slots
        self.expert_of = np.full(slot_count, EMPTY, np.int32)
        self.pin_count = np.zeros(slot_count, np.uint8)
        # A memoryview is faster than an array for single elements.
        self._pin_count, self._load_state = self.pin_count.data, self.load_state.data
        self._slot_of, self._expert_of = self.slot_of.data, self.expert_of.data
        self._layer_shape = expert_counts, main_layer_count

        rows = zip(pools, self.pools, strict=True)
        fields = [(nbytes, pool.start, pool.stop, pool.start, 0, 0) for (nbytes, _), pool in rows]
        self._pool_records = np.array(fields, layout.POOL_RECORD)
        self._candidates = np.zeros(slot_count, np.int64), np.zeros(slot_count, np.float32)
        self.missing, self.demanded = np.zeros((2, 1 + max(expert_counts, default=0)), np.int64)
        self.layers = np.zeros(len(expert_counts), layout.LAYER_RECORD)
        self.state_array = np.zeros(1, layout.CACHE_RECORD)
        self.state = self.state_array[0]
        set_fields(
            self.state,
            pool_count=len(pools),
            pools=self._pool_records,
            records=records,
            expert_of=self.expert_of,
            pin_count=self.pin_count,
            candidates=self._candidates[0],
            candidate_keys=self._candidates[1],
            layers=self.layers,
            main_layer_count=main_layer_count,
            missing=self.missing,
            demanded=self.demanded,
            min_probability=1,
        )
        bounds = pairwise(accumulate(expert_counts, initial=0))
        self.tables = [self._create_table(index, *pair) for index, pair in enumerate(bounds)]

        self._result = (result := np.zeros(1, np.int64)).data
        self._kernels = kernels  # keeps their machine code loaded
        self._allocate_slot = bind_function(kernels["allocate_slot"], 5, self.state_array, result)
        self._free_slots = bind_function(kernels["free_slots"], 3, self.state_array)
        self._update_scores = bind_function(kernels["update_scores"], 7)
        self._resolve_experts = bind_function(kernels["resolve_experts"], 7)
        self._set_predictions = bind_function(kernels["set_predictions"], 2)

    def _create_table(self, index: int, start: int, end: int) -> ExpertCacheTable:
        counts, main_count = self._layer_shape
        # The first layer, and any optional one, follows the last main layer or an optional one.
        previous_records = self.records[sum(counts[: max(main_count - 1, 0)]) :]
        if 0 < index < main_count:
            previous_records = self.records[start - counts[index - 1] : start]
        records, predicted = self.records[start:end], np.zeros(1 + end - start, np.int64)
        set_fields(
            self.layers[index],
            cache=self.state_array,
            index=index,
            first_expert=start,
            expert_count=end - start,
            records=records,
            previous_records=previous_records,
            previous_count=len(previous_records),
            predicted=predicted,
        )
        address = self.layers[index:].ctypes.data
        return ExpertCacheTable(address, records, self.missing, predicted, self.state_array)

    def create_sibling(self, pools: Sequence[tuple[int, int]]) -> "ExpertCache":
        """Return an empty cache of the same experts, for another tier."""
        expert_counts, main_layer_count = self._layer_shape
        return ExpertCache(self._kernels, expert_counts, pools, main_layer_count)

    def resolve_experts(self, layer_index: int, expert_indices: np.ndarray) -> list[int]:
        """Run the lookup of `Ops.resolve_experts` on the host, and return the missing experts.

        `expert_indices` is [token, rank]. It and the result count from the layer's start.
        """
        table, count = self.tables[layer_index], expert_indices.size
        # The indices, the list of active experts, and the kernel's scratch memory.
        buffer = np.empty(2 * count + 1 + len(table.records), np.int64)
        buffer[:count], address = expert_indices.ravel(), buffer.ctypes.data
        arguments = 0, address + 8 * (2 * count + 1), address, *expert_indices.shape
        self._update_scores(*arguments, table.address, 1)
        self._resolve_experts(*arguments, address + 8 * count, table.address)
        return self.missing[1 : 1 + self.missing[0]].tolist()

    def set_predictions(self, layer_index: int, probabilities: np.ndarray) -> None:
        """Replace a layer's prediction by `probabilities` [expert] for its next lookup."""
        values = np.ascontiguousarray(probabilities, np.float32)
        self._set_predictions(self.tables[layer_index].address, values.ctypes.data)

    def allocate_slot(self, expert: int, nbytes: int, force: bool = False) -> int:
        """Assign a slot of at least `nbytes` to `expert`, which has none or is `NON_EXPERT`.

        Take the first pool's lowest empty slot, or else evict its unpinned expert of lowest score,
        or else try the next pool. An expert that is `in_use` or predicted is evicted only with
        `force`, if no pool has another. Return the slot, unpinned, or -1 if none is available.
        """
        self._allocate_slot(expert, nbytes, NEEDED if force else UNUSED)
        return self._result[0]

    def start_loading(self, expert: int, slot: int) -> None:
        """Give `expert` the `slot` that was allocated to `NON_EXPERT`, and pin it."""
        self._slot_of[expert], self._expert_of[slot] = slot, expert
        self._load_state[expert], self._pin_count[slot] = LOADING, 1

    def set_redundant(self, expert: int, is_redundant: bool) -> None:
        """Set whether `expert`, if it has a slot, is evicted before any other."""
        if self._slot_of[expert] >= 0:
            self.records["is_redundant"][expert] = is_redundant
            self._pool_records["cursor_end"] = 0  # the candidates are ranked again

    def free_slots(self, slots: range) -> None:
        """Empty `slots`, even if they are pinned."""
        self._free_slots(slots.start, slots.stop)

    def resize_pool(self, pool_index: int, slot_count: int) -> range:
        """Use only a pool's first `slot_count` slots, and return those that this frees.

        `slot_count` must not exceed the pool's capacity.
        """
        pool = self.pools[pool_index]
        self._pool_records["end"][pool_index] = pool.start + slot_count
        self.free_slots(freed_slots := range(pool.start + slot_count, pool.stop))
        self.pools[pool_index] = range(pool.start, freed_slots.start)
        return freed_slots

    def pin_slot(self, slot: int) -> None:
        self._pin_count[slot] += 1

    def unpin_slot(self, slot: int) -> None:
        self._pin_count[slot] -= 1

    def set_load_state(self, expert: int, load_state: int) -> None:
        self._load_state[expert] = load_state

    def seed_scores(self, scores: np.ndarray) -> None:
        """Initialise the scores of the first `len(scores)` experts, before any lookup."""
        self.records["slow_count"][: len(scores)] = self.score[: len(scores)] = scores

    def clear_in_use(self) -> None:
        """Let any unpinned expert be evicted. No lookup kernel may be queued."""
        self.records["in_use"] = self.records["probability"] = 0

    def clear(self) -> None:
        """Empty every slot, and keep the scores. No lookup kernel may be queued."""
        self.free_slots(range(len(self.expert_of)))
        self.clear_in_use()
        self.demanded[0] = self.state["is_waiting"] = 0
        for table in self.tables:
            table.predicted[0] = 0
