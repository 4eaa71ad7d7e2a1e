"""`flashstream bench`: a timed answer beside the limit that the disk and RAM set."""

from typing import Any, TextIO

from flashstream.chat.chat_model import ChatModel
from flashstream.measure.bandwidth import measure_ram
from flashstream.measure.optimal_cache import count_optimal_misses
from flashstream.measure.timeline import PYTHON, Timeline
from flashstream.streaming.bundles import ExpertBlock
from flashstream.systems.hardware import DiskProfile
from flashstream.utils.sizes import MIB


def _compute_optimal_read_bytes(
    model: ChatModel, pass_count: int, experts_used: list[ExpertBlock]
) -> int:
    """Return the bytes that Belady's policy reads in all weight memory, prefetch slots too."""
    weights, requirements = model.decoder.weights, model.plan.requirements
    capacity = weights.cache.limit - weights.reader.arena.start - requirements.resident_bytes
    capacity -= sum(window.slot_count * window.table.chunk_bytes for window in requirements.windows)
    dense_bytes = sum(block.nbytes for block in weights.dense.blocks)
    read_bytes = max(dense_bytes - capacity, 0) * pass_count
    if experts_used:
        expert_bytes = min(block.nbytes for block in experts_used)  # a lower bound
        slot_count = max(capacity - dense_bytes, 0) // expert_bytes
        read_bytes += count_optimal_misses(experts_used, slot_count) * expert_bytes
    return read_bytes


def _measure_ram_bandwidth(model: ChatModel) -> float:
    """Return the best of many trials on the arena, in bytes a second."""
    arena = model.decoder.weights.reader.arena
    nbytes = min(model.plan.ram.arena_bytes, model.weight_bytes, 1024 * MIB)
    return float(measure_ram(model.decoder.device, arena.view(arena.start, nbytes)).max())


def run_bench(
    model: ChatModel,
    disk: DiskProfile,
    prompt: str,
    raw: bool,
    max_tokens: int,
    trace_file: TextIO | None,
) -> dict[str, Any]:
    weights = model.decoder.weights
    answer = (model.generate if raw else model.chat)(prompt, max_tokens=max_tokens, ignore_eos=True)
    next(answer)
    timeline = Timeline(model.decoder, trace_file is not None)
    cache_stats = weights.prefetcher.stats
    prefill_neuron_bytes = cache_stats.missed_neuron_bytes
    expert_log = weights.experts.start_usage_log()
    answer.read()
    stats, (seconds, serial_s, read_service_s) = answer.stats, timeline.stop()
    if trace_file:
        timeline.write_trace(trace_file)
    token_count = max(stats.new_tokens - 1, 1)
    experts_used = [
        weights.experts.blocks[block_id] for block_ids in expert_log for block_id in block_ids
    ]
    optimal_bytes = _compute_optimal_read_bytes(model, stats.decode_passes, experts_used)
    # Neuron reads are too many to simulate, so their misses count as optimal.
    optimal_bytes += cache_stats.missed_neuron_bytes - prefill_neuron_bytes
    ram_rate = _measure_ram_bandwidth(model)
    limits = {"disk": optimal_bytes / disk.bytes_per_s, "RAM": stats.decode_used_bytes / ram_rate}
    limited_by = max(limits, key=limits.__getitem__)
    seconds[PYTHON] = stats.decode_s - sum(seconds.values())
    return {
        "disk_bytes_per_s": disk.bytes_per_s,
        "request_s": disk.request_s,
        "reader": weights.reader.disk.description,
        "ram_bytes_per_s": ram_rate,
        "prefill_tok_s": stats.prefill_tok_s,
        "decode_tok_s": stats.decode_tok_s,
        "tokens_per_pass": token_count / max(stats.decode_passes, 1),
        "limit_tok_s": token_count / max(limits[limited_by], 1e-9),
        "limited_by": limited_by,
        "share_of_limit": limits[limited_by] / max(stats.decode_s, 1e-9),
        "read_bytes_per_token": stats.read_bytes_per_token,
        "optimal_bytes_per_token": optimal_bytes / token_count,
        "one_thread_ms_per_token": 1e3 * serial_s / token_count,
        "ms_per_token": {
            name: 1e3 * duration_s / token_count for name, duration_s in seconds.items()
        },
        "read_service_ms_per_token": {
            name: 1e3 * duration_s / token_count for name, duration_s in read_service_s.items()
        },
    }
