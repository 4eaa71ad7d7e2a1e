"""What the expert caches need from a GPU, beside `Device`. That device's `ops` implement it.

An address table is int64 [expert]: the address of its chunk in VRAM, or 0 to skip the expert.
"""

from typing import Protocol

import numpy as np

from flashstream.kernels.device import Device
from flashstream.kernels.expert_split import SplitTable
from flashstream.kernels.ops import CpuExpertOps, FfnJob, RouterJob
from flashstream.store.buffers import Routes, Tensor


class OffloadEstimator(Protocol):
    """The measured rates of the link from RAM to VRAM, and of the CPU."""

    forced_cpu_fraction: float | None  # overrides the rates

    def estimate_upload_s(self, nbytes: float) -> float: ...

    def estimate_cpu_s(self, nbytes: float, row_count: float = 1) -> float: ...

    def add_cpu_sample(self, nbytes: float, row_count: float, elapsed_s: float) -> None: ...


class CopyQueue(Protocol):
    """Copies in one direction between RAM and VRAM. They run in order, and are numbered from 1."""

    def copy(self, target: int, source: int, nbytes: int) -> int:
        """Queue a copy, and return its number."""

    def poll(self) -> int:
        """Return the number of copies that have completed, without waiting."""

    def synchronize(self) -> None:
        """Wait for all copies."""


class HostExpertOps(CpuExpertOps, Protocol):
    """The CPU's operators, when it assists a GPU."""

    def split_experts(self, routes: Routes, table: SplitTable, is_first: bool) -> None:
        """Assign the experts of `table.missing`, and list the CPU's in `routes.active_experts`.

        The first split of a batch in a layer also clears the outputs that accumulate.
        """


class GpuExpertOps(Protocol):
    @property
    def host(self) -> Device:
        """The CPU."""

    @property
    def host_ops(self) -> HostExpertOps:
        """Those of `host`. They take what the `get_host_*` methods return."""

    @property
    def expert_uploads(self) -> CopyQueue: ...

    @property
    def expert_downloads(self) -> CopyQueue: ...

    @property
    def host_experts(self) -> np.ndarray:
        """int32 [expert]: 1 if `combine` must take the expert's rows from the host."""

    @property
    def is_repeatable(self) -> bool:
        """Whether results must not depend on the cache, so that the CPU may compute no expert."""

    @property
    def rates(self) -> OffloadEstimator: ...

    def upload_address_table(self, addresses: np.ndarray) -> int:
        """Return the address of a constant copy in VRAM."""

    def allocate_address_table(self, expert_count: int) -> np.ndarray:
        """Return zeros that kernels read while they run.

        An entry must not change while a queued `run_experts` has rows for its expert.
        """

    def enable_route_mirroring(self) -> None:
        """Make each `route` visible to the host, once a later event has completed."""

    def mirror_input(self, x: Tensor) -> None:
        """Likewise for the experts' input `x`."""

    def mirror_router_logits(self, job: RouterJob) -> RouterJob:
        """Likewise for the logits of `job`. Return the job for `host`."""

    def get_host_routes(self, routes: Routes) -> Routes: ...

    def get_host_job(self, job: FfnJob) -> FfnJob: ...

    def run_experts(self, job: FfnJob, routes: Routes, address_table: int) -> None:
        """Fill the rows of `job.y` that belong to the experts in `address_table`."""

    def order_kernels_after_upload(self, upload_number: int) -> None: ...

    def order_uploads_after_download(self, download_number: int) -> None: ...

    def synchronize_kernels(self) -> None: ...
