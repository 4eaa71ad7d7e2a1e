"""How far ahead experts are predicted, and the memory that this takes outside the arena."""

from flashstream.architecture import Architecture, Router
from flashstream.store.buffers import Tensor

# The mixture layers that are predicted from one hidden state: for one token, and for a short batch.
# A longer batch has enough to read in one layer, and a second's experts would only evict more.
DECODE_DEPTH_COUNT, SHORT_BATCH_DEPTH_COUNT, MAX_SHORT_BATCH_TOKENS = 4, 2, 32
MAX_PREDICTED_TOKENS = 256  # of a batch: so many already select most experts
QUANTIZED_BLOCK_ROWS = 64  # of a router, which are decoded at a time
_STATE_BYTES_PER_EXPERT = 4 + 32 * DECODE_DEPTH_COUNT  # if every expert is a candidate


def get_predicted_routers(model: Architecture) -> dict[int, Router]:
    """Return, by layer, the routers of the main layers whose selection depends on the state."""
    return {layer: ffn.router for layer, ffn in model.routed_ffns.items() if not ffn.router.hashed}


def estimate_predictor_bytes(model: Architecture) -> int:
    counts = [router.expert_count for router in get_predicted_routers(model).values()]
    logit_bytes = MAX_PREDICTED_TOKENS * Tensor.get_stride(max(counts)) if counts else 0
    return logit_bytes + sum(counts) * _STATE_BYTES_PER_EXPERT


def can_copy_routers(model: Architecture) -> bool:
    """Return whether a router's input is an RMS norm of the state, which a copy can include."""
    has_rms_norm = model.norm.pre_norm and not model.norm.centred
    return has_rms_norm and not model.streams and bool(get_predicted_routers(model))


def estimate_router_copy_bytes(model: Architecture) -> int:
    """Return the size of the 8-bit copies, with their scales and the buffer that creates them."""
    row_count = sum(router.expert_count + 4 for router in get_predicted_routers(model).values())
    return (row_count + 4 * QUANTIZED_BLOCK_ROWS) * Tensor.get_stride(model.hidden_size) // 4
