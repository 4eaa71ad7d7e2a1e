"""Split rules for the tensors that llama.cpp's converter concatenates by rows.

A row is whole quantised blocks, so a split changes no value.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise

from flashstream.architecture import Architecture, Attention, DeltaNet, GatedStreams, Mixer
from flashstream.checkpoint.formats.tensors import LazyTensor
from flashstream.checkpoint.gguf.tensor_names import split_block_index
from flashstream.checkpoint.gguf.tensor_views import RowSlice
from flashstream.errors import CheckpointError


@dataclass(frozen=True)
class SplitRule:
    part_names: tuple[str, ...]  # in row order, as an unfused file names them
    # Of every part but the first, which has the remaining rows. 0 if the layer has no such parts.
    get_row_count: Callable[[Architecture, Mixer | None], int]


def _get_kv_size(model: Architecture, mixer: Mixer | None) -> int:
    return mixer.kv_size if isinstance(mixer, Attention) else 0


def _get_gate_size(model: Architecture, mixer: Mixer | None) -> int:
    return mixer.output_size if isinstance(mixer, DeltaNet) else 0


def _get_value_head_count(model: Architecture, mixer: Mixer | None) -> int:
    return mixer.value_head_count if isinstance(mixer, DeltaNet) else 0


def _get_stream_count(model: Architecture, mixer: Mixer | None) -> int:
    return model.streams.count if isinstance(model.streams, GatedStreams) else 0


SPLIT_RULES = {
    "attn_qkv": SplitRule(("attn_q", "attn_k", "attn_v"), _get_kv_size),
    "attn_qkv_gate": SplitRule(("attn_qkv", "attn_gate"), _get_gate_size),
    "ssm_beta_alpha": SplitRule(("ssm_beta", "ssm_alpha"), _get_value_head_count),
    "hc_attn_down_inject": SplitRule(("hc_attn_down", "hc_attn_inject"), _get_stream_count),
    "hc_ffn_down_inject": SplitRule(("hc_ffn_down", "hc_ffn_inject"), _get_stream_count),
}


def split_fused_tensor(
    tensor: LazyTensor, model: Architecture, mixer: Mixer | None
) -> list[LazyTensor]:
    """Return the parts of a weight or bias, or `[tensor]` if no rule applies in its layer."""
    stem, _, suffix = split_block_index(tensor.name)[1].rpartition(".")
    rule = SPLIT_RULES.get(stem)
    if not rule or suffix not in ("weight", "bias") or len(tensor.shape) > 2:
        return [tensor]
    if not (row_count := rule.get_row_count(model, mixer)):
        return [tensor]
    later_row_counts = [row_count] * (len(rule.part_names) - 1)
    if (first_row_count := tensor.shape[0] - sum(later_row_counts)) <= 0:
        raise CheckpointError(
            f"{tensor} has {tensor.shape[0]} rows, but the header implies more than "
            f"{sum(later_row_counts)}"
        )
    bounds = pairwise(accumulate(later_row_counts, initial=first_row_count))
    row_ranges = [range(first_row_count), *(range(*pair) for pair in bounds)]
    return [
        RowSlice(tensor.name.replace(stem, part_name), tensor, rows)
        for part_name, rows in zip(rule.part_names, row_ranges, strict=True)
    ]
