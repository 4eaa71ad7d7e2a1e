"""The GPU's `GpuExpertOps`: computing experts, copying them, and sharing a layer with the CPU."""

import numpy as np

from flashstream.kernels.cuda.matmul.experts import run_experts
from flashstream.kernels.cuda.moe.expert_copies import CudaCopyQueue
from flashstream.kernels.cuda.runtime.context import CudaContext
from flashstream.kernels.cuda.runtime.launcher import CudaLauncher
from flashstream.kernels.ops import FfnJob
from flashstream.store.buffers import Routes, Tensor

TASKS_PER_THREAD = 3  # as the thread that drives the GPU starts late on the CPU's experts


class CudaExpertOps(CudaLauncher):
    def __init__(self, context: CudaContext) -> None:
        super().__init__(context)
        self.host, self.rates = context.host, context.rates
        self.host_ops = context.host.ops.subdivide_tasks(TASKS_PER_THREAD)
        self.expert_uploads = CudaCopyQueue(context.driver)
        self.expert_downloads = CudaCopyQueue(context.driver)

    @property
    def is_repeatable(self) -> bool:
        return self._context.is_repeatable

    def upload_address_table(self, addresses: np.ndarray) -> int:
        return self._context.upload_table(addresses)

    def allocate_address_table(self, expert_count: int) -> np.ndarray:
        """It is in pinned RAM, as a copy to VRAM would queue behind the uploads of experts."""
        return self._context.allocate_pinned(8 * expert_count).view(np.int64)

    def enable_route_mirroring(self) -> None:
        self._context.mirrors_routes = True

    def mirror_input(self, x: Tensor) -> None:
        if not self._context.uses_decode_kernels(x.row_count):  # otherwise `route` stores it
            self._context.start_download(x.address, x.row_count * x.stride)

    def get_host_routes(self, routes: Routes) -> Routes:
        return Routes(routes.top_k, *(a + self._context.mirror_offset for a in routes[1:]))

    def get_host_job(self, job: FfnJob) -> FfnJob:
        matrices = {name: matrix.host for name, matrix in job.matrices.items()}
        return FfnJob(matrices, job.activation, *map(self._context.get_mirror_tensor, job[2:]))

    def run_experts(self, job: FfnJob, routes: Routes, address_table: int) -> None:
        run_experts(self._context, job, routes, address_table)

    def order_kernels_after_upload(self, upload_number: int) -> None:
        self._context.stream.wait(self.expert_uploads.get_event(upload_number))

    def order_uploads_after_download(self, download_number: int) -> None:
        self.expert_uploads.stream.wait(self.expert_downloads.get_event(download_number))

    def synchronize_kernels(self) -> None:
        self._context.stream.synchronize()
