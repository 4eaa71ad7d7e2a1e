"""The planner's description of a machine: its backends' capabilities, its GPU and its disk."""

import sys
from dataclasses import dataclass
from enum import StrEnum

RAM_BYTES_PER_S = 20e9  # per thread, up to three; only used to compare compute with I/O


@dataclass(frozen=True)
class DiskProfile:
    bytes_per_s: float
    request_s: float  # the fixed cost of one read request

    def get_max_gap_chunks(self, chunk_bytes: int) -> int:
        """Return how many unneeded chunks are cheaper to read than to skip with a new request."""
        return min(int(self.request_s * self.bytes_per_s / chunk_bytes), 15)


class OptionalOperation(StrEnum):
    """An operation that only some models need. The values appear in messages to the user."""

    RECURRENCE = "Gated DeltaNet layers"
    CACHED_ROWS = "latent, compressed or indexed attention"
    CONVOLUTIONS = "Mamba-2 layers or short convolutions"
    STREAMS = "several residual streams"
    LAYER_EMBEDDINGS = "embeddings for each layer"
    SHARED_KV = "layers that share keys and values"


@dataclass(frozen=True)
class Capabilities:
    """What a backend supports, and its scratch memory."""

    encodings: frozenset[str]
    operations: frozenset[OptionalOperation]
    activations: frozenset[str]
    kv_bits: frozenset[int]
    supports_mixed_gate_up: bool = False  # whether gate and up rows may differ in their encoding
    scratch_bytes_per_thread: int = 0


@dataclass(frozen=True)
class Gpu:
    name: str
    vram_bytes: int  # the budget
    capabilities: Capabilities
    uuid: str = ""
    driver: str = ""
    multiprocessor_count: int = 0
    is_integrated: bool = False  # whether VRAM and RAM are the same memory, with one budget


@dataclass(frozen=True)
class Hardware:
    cpu: Capabilities
    gpu: Gpu | None = None  # None if no GPU may be used
    disk: DiskProfile | None = None  # the store's disk, measured when a plan needs it
    platform: str = sys.platform
    # Used by libraries that cannot be unloaded; counts against the budget.
    loaded_library_bytes: int = 0


def estimate_ram_bytes_per_s(thread_count: int) -> float:
    return RAM_BYTES_PER_S * min(thread_count, 3)
