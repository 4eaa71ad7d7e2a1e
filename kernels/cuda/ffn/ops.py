"""The GPU's operators for a dense FFN. Neurons in RAM are divided between uploads and the CPU."""

from collections.abc import Iterator

import numpy as np

from flashstream.kernels.cuda.ffn import decode, gemm
from flashstream.kernels.cuda.ffn.cpu_neurons import CpuNeurons
from flashstream.kernels.cuda.ffn.entries import SlotTable
from flashstream.kernels.cuda.ffn.locations import NeuronLocations
from flashstream.kernels.cuda.pointwise.ops import CudaPointwiseOps
from flashstream.kernels.cuda.runtime.context import CudaContext
from flashstream.kernels.cuda.uploads import Chunks
from flashstream.kernels.cuda.weights import CudaWeights
from flashstream.kernels.ops import FfnJob, NeuronRange, SelectionJob
from flashstream.store.buffers import Tensor


def _split_by_bytes(
    blocks: np.ndarray, neuron_bytes: np.ndarray, max_bytes: int
) -> Iterator[slice]:
    """Split neurons into batches of complete `blocks`, each of at most `max_bytes`."""
    start, ends = 0, neuron_bytes.cumsum()
    while start < len(blocks):
        end = int(ends.searchsorted(ends[start] - neuron_bytes[start] + max_bytes, "right"))
        end = int(blocks.searchsorted(blocks[end])) if end < len(blocks) else end
        assert end > start, f"a block of neurons exceeds an upload slot of {max_bytes} bytes"
        yield slice(start, end)
        start = end


class CudaNeuronOps(CudaPointwiseOps):
    def __init__(self, context: CudaContext) -> None:
        super().__init__(context)
        self.cpu_neurons = CpuNeurons(context)
        self._neuron_locations: dict[CudaWeights, NeuronLocations] = {}
        self._has_neuron_output = False  # whether a launch of the current job has written `y`
        self._uses_cpu_neurons = False  # in the current job
        self._neuron_mask: Tensor | None = None  # once the current job's mask is in VRAM

    def select_neurons(self, job: SelectionJob) -> None:
        """The host needs the mask, so it selects from the downloaded scores."""
        context = self._context
        for tensor in (job.scores, job.gates):
            context.start_download(tensor.address, tensor.row_count * tensor.stride)
        context.stream.synchronize()
        scores, gates = map(context.get_mirror_tensor, (job.scores, job.gates))
        context.host.ops.select_neurons(job._replace(scores=scores, gates=gates))

    def begin_neurons(self, job: FfnJob) -> None:
        context, down = self._context, job.matrices["down"]
        if not (locations := self._neuron_locations.get(down)):
            locations = self._neuron_locations[down] = NeuronLocations(context, down)
        self._has_neuron_output, self._uses_cpu_neurons, self._neuron_mask = False, False, None
        if (ram_count := down.chunk_count - locations.vram_count) and not context.is_repeatable:
            nbytes = ram_count * locations.chunk_bytes
            self._uses_cpu_neurons = context.rates.compute_cpu_fraction(nbytes, job.x.row_count) > 0
        if self._uses_cpu_neurons:
            self.cpu_neurons.begin_job(job)

    def _launch_slots(self, job: FfnJob, slots: SlotTable) -> None:
        context = self._context
        kernels = decode if context.uses_decode_kernels(job.x.row_count) else gemm
        kernels.launch_neurons(context, job, slots, self._neuron_mask, self._has_neuron_output)
        self._has_neuron_output = True

    def _upload_and_launch(self, job: FfnJob, neurons: np.ndarray, chunks: np.ndarray) -> None:
        """Launch `neurons`, after uploading those of `chunks` that are in RAM."""
        context, locations = self._context, self._neuron_locations[job.matrices["down"]]
        is_in_ram, blocks = ~context.memory.contains(chunks), neurons // locations.block_size
        starts_block = np.diff(blocks, prepend=-1) > 0
        neuron_bytes = is_in_ram * locations.chunk_bytes + starts_block * locations.scale_bytes
        for batch in _split_by_bytes(blocks, neuron_bytes, context.uploads.slot_bytes):
            targets, indices = chunks[batch].copy(), np.flatnonzero(is_in_ram[batch])
            indices = indices[targets[indices].argsort()]  # a table's chunks may be shuffled
            scales = locations.scale_addresses[blocks[batch.start] : blocks[batch.stop - 1] + 1]
            parts = (
                Chunks(targets[indices], locations.chunk_bytes),
                Chunks(scales, locations.scale_bytes),
            )
            with context.uploads.upload_chunks(*parts) as (address, scale_address):
                targets[indices] = address + locations.chunk_bytes * np.arange(len(indices))
                slots = locations.write_slots(
                    neurons[batch], targets, job.x.row_count, scale_address
                )
                self._launch_slots(job, slots)

    def _run_neurons_in_ram(
        self, job: FfnJob, neuron_range: NeuronRange, neurons: np.ndarray, chunks: np.ndarray
    ) -> None:
        """Upload the first of `neurons`, while the CPU computes the rest."""
        context, locations = self._context, self._neuron_locations[job.matrices["down"]]
        nbytes, upload_count = len(neurons) * locations.chunk_bytes, len(neurons)
        if self._uses_cpu_neurons:
            cpu_fraction = context.rates.compute_cpu_fraction(nbytes, job.x.row_count)
            unit = 1 if locations.is_predicted else locations.block_size
            if cpu_fraction:
                upload_count = round((1 - cpu_fraction) * len(neurons) / unit) * unit
        if upload_count:
            self._upload_and_launch(job, neurons[:upload_count], chunks[:upload_count])
        if upload_count < len(neurons):
            rest = neurons[upload_count:], chunks[upload_count:]
            self.cpu_neurons.submit_neurons(job, neuron_range, *rest)

    def run_neurons(self, job: FfnJob, neuron_range: NeuronRange) -> None:
        context, locations = self._context, self._neuron_locations[job.matrices["down"]]
        start, end, slot_neurons, mask, on_activations = neuron_range
        token_count = job.x.row_count
        assert not on_activations, "only the CPU reports activations"
        # A single token uses every neuron that its predictor lists.
        needs_mask = slot_neurons is not None and (token_count > 1 or not locations.is_predicted)
        if needs_mask and not self._neuron_mask:
            source = mask.address + context.mirror_offset
            context.stream.copy(mask.address, source, token_count * mask.stride)
            self._neuron_mask = mask
        if locations.is_predicted and slot_neurons is not None:
            slots = start + np.flatnonzero(slot_neurons[start:end] >= 0)
            neurons, chunks = slot_neurons[slots], locations.chunk_addresses[slots]
            # A repeatable sum needs each run of neurons in one launch, wherever they are.
            if not context.is_repeatable and (is_hot := context.memory.contains(chunks)).any():
                hot_slots = locations.write_slots(neurons[is_hot], chunks[is_hot], token_count)
                self._launch_slots(job, hot_slots)
                neurons, chunks = neurons[~is_hot], chunks[~is_hot]
        else:
            if start < (vram_end := min(end, locations.vram_count)):
                self._launch_slots(job, locations.get_resident_slots(start, vram_end, token_count))
                start = vram_end
            neurons, chunks = np.arange(start, end), locations.chunk_addresses[start:end]
        if len(neurons):
            self._run_neurons_in_ram(job, neuron_range, neurons, chunks)

    def end_neurons(self, job: FfnJob) -> None:
        if not self._has_neuron_output:
            self.clear(job.y)
        if cpu_output := self.cpu_neurons.wait_for_output():
            self.add(job.y, cpu_output, 1.0)
