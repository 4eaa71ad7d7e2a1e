"""A model's memory requirements, with or without predictors and a draft model."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from typing import NamedTuple, Self

import numpy as np

from flashstream.architecture import Architecture
from flashstream.planning.expert_prediction import estimate_predictor_bytes
from flashstream.planning.extents import count_chunks, sum_table_bytes
from flashstream.planning.kv_layout import KvLayout
from flashstream.planning.neuron_selection import NeuronChoices
from flashstream.planning.options import PlanOptions
from flashstream.planning.reservations import estimate_max_text_bytes
from flashstream.planning.stored_model import StoredModel
from flashstream.planning.workspace import (
    MAX_GPU_BATCH_TOKENS,
    MAX_GPU_PASS_TOKENS,
    MAX_GRAPHS,
    MAX_PASS_TOKENS,
    Workspace,
)
from flashstream.store import roles
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.store.layouts import PAGE, Table, ceil_div, round_up
from flashstream.store.roles import TableKey, TableRole
from flashstream.systems.hardware import DiskProfile, Hardware
from flashstream.utils.sizes import MIB

# Resident sizes, measured on Linux with a margin.
INTERPRETER_BYTES = 80 * MIB  # Python, the libraries, and the reader's buffers
LINKER_BYTES = 50 * MIB  # LLVM, which only Linux can page out after the kernels are loaded
TOKENIZER_GROWTH, TOKENIZER_BYTES_PER_TOKEN = 2, 300  # once loaded: per JSON byte, and per token
TOKENIZER_PEAK = 3.5  # its size while loading, over its size once loaded
COMPILER_BYTES = 220 * MIB  # on the first run: this process and the compiler's together
CHUNK_METADATA_BYTES, EXPERT_METADATA_BYTES = 32, 500
SAMPLER_BYTES_PER_TOKEN = 64  # of the vocabulary
LIST_BYTES_PER_TOKEN = 112  # a Python integer, and its entry in each list that references it
GRAPH_BYTES_PER_LAYER = 8 << 10

TYPICAL_OUTPUT_COUNT = 64  # rows of logits in a pass
STAGING_BYTES = 8 * MIB  # for each half of the staging buffer
SNAPSHOT_COUNT = 3  # recurrent states or rings, for prompts to resume from
MAX_IDLE_SEQUENCES = 16  # finished sequences in the prefix cache
LOOKUP_BYTES, MAX_LOOKUP_SLOTS = MIB, 64  # for the slots of one lookup table
MTP_HIDDEN_STATES = 200  # the maximum that are retained between passes


def count_lookup_slots(table: Table) -> int:
    return min(max(LOOKUP_BYTES // table.chunk_bytes, 2), MAX_LOOKUP_SLOTS, table.chunk_count)


def compute_lookup_bytes(table: Table) -> int:
    return count_lookup_slots(table) * table.chunk_bytes


class NeuronWindow(NamedTuple):
    """The slots that cache the selected neurons of the FFN `table`."""

    table: Table
    slot_count: int
    hot_count: int  # neurons that are never evicted
    neurons_by_frequency: np.ndarray
    max_gap_chunks: int  # unselected chunks that one read may span


class StagingLayout(NamedTuple):
    """Two halves for neurons that get no slot, a zero neuron, and space for a read's gaps."""

    neurons_per_half: int
    chunk_bytes: int
    max_neuron_count: int  # of any FFN

    @property
    def nbytes(self) -> int:
        return (2 * self.neurons_per_half + 16) * self.chunk_bytes


def plan_staging(ffns: Sequence[Table], available_bytes: int) -> StagingLayout:
    half_bytes = min(STAGING_BYTES, available_bytes // 32)
    counts = [min(half_bytes // ffn.chunk_bytes, ffn.chunk_count // 3) for ffn in ffns]
    counts += [max(ffn.shuffle_window, ffn.block_chunks) for ffn in ffns]
    chunk_bytes = max(ffn.chunk_bytes for ffn in ffns)
    return StagingLayout(max(counts), chunk_bytes, max(ffn.chunk_count for ffn in ffns))


def estimate_selection_bytes(model: StoredModel, available_bytes: float = math.inf) -> int:
    """Return the heap size of per-neuron metadata and of the copies of a pass's neuron mask."""
    neuron_counts = [table.chunk_count for table in model.ffn_tables.values()]
    # With less memory, passes are shorter.
    mask_bytes = min(max(neuron_counts) * MAX_PASS_TOKENS * 2, available_bytes / 10)
    return sum(neuron_counts) * 64 + int(mask_bytes)


@dataclass(frozen=True)
class MemoryRequirements:
    """Each `add_*` method returns a modified copy."""

    resident_tables: Sequence[Table]  # small, and never streamed
    dense_tables: Sequence[Table]  # used completely by every pass, in this order
    expert_tables: Sequence[Table]
    lookup_tables: Sequence[Table]  # embeddings, of which a token uses a few rows

    kv_layout: KvLayout
    max_context: int
    min_workspace_bytes: int
    max_workspace_bytes: int
    runtime_bytes: int  # outside the arena
    prefill_workspace_bytes: int = 0  # for a GPU's longest pass, in its largest batches
    min_budget: int = 0  # for startup
    sequence_count: int = 1  # that run concurrently
    speculative_state_count: int = 0  # recurrent states after draft tokens that may be accepted

    heap_bytes_per_token: int = 0  # outside the arena, per token in the KV cache
    caller_reservation_bytes: int = 0  # guaranteed, beside the reservation for a prompt's text
    is_elastic: bool = True  # otherwise the guaranteed reservation is set aside permanently

    windows: Sequence[NeuronWindow] = ()
    gates: Sequence[tuple[Table, Table]] = ()  # an FFN, and a resident copy of its gate rows
    staging: StagingLayout | None = None

    vram_chunk_counts: Mapping[TableKey, int] = field(default_factory=dict)  # of dense tables
    uploaded_tables: Sequence[Table] = ()  # other tables that reach VRAM through the slots
    caches_experts: bool = True  # not if all are in VRAM

    @property
    def streamable_tables(self) -> list[Table]:
        return [*self.dense_tables, *self.expert_tables, *(w.table for w in self.windows)]

    @property
    def state_count(self) -> int:
        count = self.sequence_count + SNAPSHOT_COUNT + self.speculative_state_count
        return count if self.kv_layout.state_bytes else 0

    @property
    def state_pool_bytes(self) -> int:
        return self.state_count * self.kv_layout.state_bytes

    @property
    def resident_bytes(self) -> int:
        nbytes = sum_table_bytes([*self.resident_tables, *(gate for _, gate in self.gates)])
        nbytes += sum(map(compute_lookup_bytes, self.lookup_tables))
        return round_up(nbytes + (self.staging.nbytes if self.staging else 0), PAGE)

    @property
    def tables(self) -> list[Table]:
        tables = [*self.resident_tables, *self.dense_tables, *self.expert_tables]
        tables += [*self.lookup_tables, *(w.table for w in self.windows), *self.uploaded_tables]
        return tables + [scales for table in tables if (scales := table.side_scales)]

    @property
    def expert_counts(self) -> Counter[int]:
        """The number of experts of each size in bytes."""
        counts = Counter[int]()
        for table in self.expert_tables:
            counts[table.chunk_bytes] += table.chunk_count
        return counts

    def compute_kv_bytes(self, page_count: int) -> int:
        """Return the size of `page_count` KV pages and of all recurrent states."""
        return self.kv_layout.compute_bytes(page_count) + self.state_pool_bytes

    def compute_heap_bytes(self, context: int) -> int:
        """Return the permanent size outside the arena, including the sequences' block tables."""
        row_count = (MAX_IDLE_SEQUENCES + self.sequence_count) * len(self.kv_layout.page_pools)
        return self.runtime_bytes + row_count * 8 * ceil_div(context, PAGE_TOKENS)

    def compute_guaranteed_reservation(self, context: int) -> int:
        """Return the bytes that can be reserved even beside a full `context`."""
        return estimate_max_text_bytes(context) + self.caller_reservation_bytes

    def add_overhead(self, nbytes: int) -> Self:
        return replace(self, runtime_bytes=self.runtime_bytes + nbytes)

    def make_embeddings_resident(self) -> Self:
        """Spare each token a read. A tied head is already a dense table."""
        tables = [table for table in self.lookup_tables if table.role is TableRole.EMBEDDING]
        return replace(
            self,
            resident_tables=[*self.resident_tables, *tables],
            lookup_tables=[table for table in self.lookup_tables if table not in tables],
        )

    def add_mtp_layer(self, model: Architecture) -> Self:
        """Make the MTP layer and the head resident, as every draft token uses them."""

        def is_for_drafts(table: Table) -> bool:
            return table.layer == len(model.layers) or table.role is TableRole.HEAD

        return replace(
            self.add_overhead(MTP_HIDDEN_STATES * 4 * model.residual_size),
            resident_tables=[*self.resident_tables, *filter(is_for_drafts, self.dense_tables)],
            dense_tables=[*filterfalse(is_for_drafts, self.dense_tables)],
            lookup_tables=[*filterfalse(is_for_drafts, self.lookup_tables)],
            speculative_state_count=1,
        )

    def add_draft_model(self, model: StoredModel, options: PlanOptions) -> Self:
        """Add the draft model of `model`, which is resident and has its own KV pools."""
        draft = model.draft_architecture
        assert draft
        tables = [table for table in model.draft_tables if table.role is not TableRole.FFN_SCALES]
        workspace = Workspace(draft, options.min_pass_tokens, options.min_pass_outputs)
        kv_layout = KvLayout.from_architecture(draft, options.kv_bits, is_draft=True)
        return replace(
            self.add_overhead(count_chunks(model.draft_tables) * 16),
            resident_tables=[*self.resident_tables, *tables],
            kv_layout=self.kv_layout.add_draft(kv_layout),
            min_workspace_bytes=max(self.min_workspace_bytes, workspace.nbytes),
        )

    def add_neuron_windows(
        self, model: StoredModel, choices: NeuronChoices, disk: DiskProfile, available_bytes: int
    ) -> Self:
        """Give each layer in `choices` a resident predictor, and a window in place of its FFN."""
        biases = (t for t in model.get_tables(TableRole.PREDICTOR_BIAS) if t.layer in choices)
        resident, gates, windows = [*self.resident_tables, *biases], [], []
        for layer, choice in choices.items():
            ffn, predictor = model.ffn_tables[layer], choice.predictor
            resident += filter(None, [ffn.side_scales])
            if predictor.is_exact:
                gates.append((ffn, predictor.stages[0]))
            else:
                resident += predictor.stages
            if predictor.audit_table:
                gates.append((ffn, predictor.audit_table))
            order = predictor.statistics.neurons_by_frequency
            max_gap = disk.get_max_gap_chunks(ffn.chunk_bytes)
            windows.append(NeuronWindow(ffn, choice.slot_count, choice.hot_count, order, max_gap))
        ffns = [window.table for window in windows]
        return replace(
            self.add_overhead(estimate_selection_bytes(model, available_bytes)),
            resident_tables=resident,
            dense_tables=[table for table in self.dense_tables if table not in ffns],
            gates=gates,
            windows=windows,
            staging=plan_staging(ffns, available_bytes),
        )


def _estimate_metadata_bytes(model: StoredModel) -> int:
    lookup_count = count_chunks(model.get_tables(*roles.LOOKUP_ROLES))  # one byte each
    other_count = count_chunks(e.table for e in model.weights.entries.values()) - lookup_count
    nbytes = lookup_count + other_count * CHUNK_METADATA_BYTES
    nbytes += count_chunks(model.get_tables(TableRole.EXPERTS)) * EXPERT_METADATA_BYTES
    nbytes += estimate_predictor_bytes(model.architecture)
    nbytes += model.architecture.vocab_size * SAMPLER_BYTES_PER_TOKEN
    return nbytes + MAX_GRAPHS * GRAPH_BYTES_PER_LAYER * len(model.architecture.layers)


def compute_requirements(
    model: StoredModel, options: PlanOptions, hardware: Hardware
) -> MemoryRequirements:
    """Return the requirements of `model` with no draft model and with every neuron used."""
    architecture, get_tables = model.architecture, model.get_tables
    library_bytes = INTERPRETER_BYTES + (0 if hardware.platform == "linux" else LINKER_BYTES)
    tokenizer_bytes = sum(
        table.nbytes * TOKENIZER_GROWTH + architecture.vocab_size * TOKENIZER_BYTES_PER_TOKEN
        for table in get_tables(TableRole.TOKENIZER)
    )
    runtime_bytes = library_bytes + tokenizer_bytes + _estimate_metadata_bytes(model)
    runtime_bytes += options.threads * hardware.cpu.scratch_bytes_per_thread
    runtime_bytes += options.overhead.fixed_bytes + hardware.loaded_library_bytes
    resident, gates, stages = get_tables(TableRole.VECTORS), [], []
    if options.stream_predictors and model.predicts_neurons:
        ffns = model.ffn_tables.items()
        gates = [(ffn, audit) for layer, ffn in ffns if (audit := model.get_audit_table(layer))]
        resident += get_tables(TableRole.PREDICTOR_BIAS)
        stages = [TableRole.PREDICTOR_IN, TableRole.PREDICTOR_OUT]
        runtime_bytes += estimate_selection_bytes(model)
    layers = get_tables(*roles.BEFORE_FFN, *stages, *roles.FROM_FFN)

    def compute_bytes(token_count: int, output_count: int, carried_count: int = 0) -> int:
        return Workspace(architecture, token_count, output_count, 0, carried_count).nbytes

    tied_roles = [TableRole.HEAD] * architecture.embedding.tied
    requirements = MemoryRequirements(
        resident_tables=resident,
        dense_tables=get_tables(*roles.BEFORE_LAYERS) + layers + get_tables(*roles.AFTER_LAYERS),
        expert_tables=get_tables(TableRole.EXPERTS),
        lookup_tables=get_tables(*roles.LOOKUP_ROLES, *tied_roles),
        kv_layout=KvLayout.from_architecture(architecture, options.kv_bits),
        max_context=architecture.max_context,
        min_workspace_bytes=compute_bytes(options.min_pass_tokens, options.min_pass_outputs),
        max_workspace_bytes=compute_bytes(MAX_PASS_TOKENS, MAX_PASS_TOKENS) * 3 // 2,
        prefill_workspace_bytes=compute_bytes(
            MAX_GPU_BATCH_TOKENS, TYPICAL_OUTPUT_COUNT, MAX_GPU_PASS_TOKENS
        ),
        runtime_bytes=runtime_bytes,
        min_budget=max(COMPILER_BYTES, library_bytes + int(tokenizer_bytes * TOKENIZER_PEAK)),
        sequence_count=options.sequences,
        heap_bytes_per_token=LIST_BYTES_PER_TOKEN,
        caller_reservation_bytes=options.overhead.get_reservation_bytes(architecture.vocab_size),
        gates=gates,
    )
    return requirements.add_mtp_layer(architecture) if architecture.mtp_layer else requirements
