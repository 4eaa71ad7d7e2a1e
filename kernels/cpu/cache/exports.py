"""The kernels of this package that are compiled and exported, each under its function's name."""

from flashstream.kernels.cpu.cache import eviction, lookup, read_queue

CACHE_KERNELS = (
    eviction.allocate_slot,
    eviction.free_slots,
    lookup.list_ready_experts,
    lookup.resolve_experts,
    lookup.set_predictions,
    lookup.update_scores,
    read_queue.poll_reads,
    read_queue.resume_reads,
    read_queue.service_reads,
    read_queue.stop_reads,
    read_queue.verify_used_experts,
)
