"""The compile-time constants of the attention kernels."""

from typing import NamedTuple

from flashstream.kernels.cuda.matmul.tiles import round_up_to_power_of_two
from flashstream.kernels.cuda.runtime.driver import DeviceProperties
from flashstream.kernels.ops import AttentionParams
from flashstream.store.buffers import get_kv_page_bytes
from flashstream.store.layouts import LANES, round_up

MIN_DOT_SIZE = 16  # of each dimension of a matmul on tensor cores
MAX_KEY_COUNT = 64  # in a block
MIN_SPLIT_COUNT, MAX_SPLIT_COUNT = 4, 32  # one program reduces all of a query's splits
MIN_SPLIT_SIZE = 256  # keys; a few more blocks take less time than a reduction
MAX_TILE_FLOATS = 8192  # in the registers of four warps


class HeadShape(NamedTuple):
    head_count: int
    kv_head_count: int
    group_size: int  # query heads per KV head
    head_dim: int
    padded_dim: int  # of a vector in a page
    tile_dim: int  # a power of two
    pair_count: int  # that RoPE rotates
    kv_bits: int
    part_bytes: int  # of one head's keys, or its values, in a page
    has_query_norm: bool
    has_key_norm: bool
    has_value_norm: bool
    has_sinks: bool
    removes_key_bias: bool
    removes_value_bias: bool


class AttentionTiles(NamedTuple):
    """A program takes `row_count` queries of one KV head, and `key_count` keys at a time."""

    row_count: int
    rows_per_token: int  # the group size; in decode, rounded up so that tokens share no program
    key_count: int
    warp_count: int
    stage_count: int
    split_count: int = 1  # the maximum number of programs that share a query's keys
    min_split_size: int = MIN_SPLIT_SIZE
    partial_row_count: int = 0  # the rows of a split's result in scratch memory
    reduced_split_count: int = 0  # the splits that the reduction loads at a time
    writes_kv: bool = False  # only for a span of one token


def get_head_shape(params: AttentionParams) -> HeadShape:
    head_dim, is_quantized = params.head_dim, params.kv_bits == 8
    return HeadShape(
        head_count=params.head_count,
        kv_head_count=params.kv_head_count,
        group_size=params.head_count // params.kv_head_count,
        head_dim=head_dim,
        padded_dim=round_up(head_dim, LANES),
        tile_dim=max(round_up_to_power_of_two(head_dim), MIN_DOT_SIZE),
        pair_count=params.rotary_dim // 2,
        kv_bits=params.kv_bits,
        part_bytes=get_kv_page_bytes(1, head_dim, params.kv_bits) // 2,
        has_query_norm=bool(params.query_norm),
        has_key_norm=bool(params.key_norm),
        has_value_norm=bool(params.value_norm),
        has_sinks=bool(params.sinks),
        removes_key_bias=is_quantized and params.removes_key_bias,
        removes_value_bias=is_quantized and params.removes_value_bias,
    )


def _has_tensor_cores(properties: DeviceProperties) -> bool:
    """Triton uses none before sm_80. Its scalar matmul needs small tiles, or it spills."""
    return properties.capability >= 80


def _choose_key_count(
    shape: HeadShape, row_count: int, buffer_count: int, properties: DeviceProperties
) -> int:
    """Return the keys in a block, so that two programs share a multiprocessor if they can."""
    max_vectors = properties.max_shared_bytes // 2 // (2 * shape.tile_dim)
    key_count = MAX_KEY_COUNT
    if shape.removes_key_bias or not _has_tensor_cores(properties):  # these use more registers
        key_count //= 2 if shape.tile_dim <= 128 else 4
    while key_count > MIN_DOT_SIZE and row_count + 2 * buffer_count * key_count > max_vectors:
        key_count //= 2
    return key_count


def choose_prefill_tiles(shape: HeadShape, properties: DeviceProperties) -> AttentionTiles:
    if properties.is_interpreted:
        return AttentionTiles(256, shape.group_size, 128, 4, 1)
    if not _has_tensor_cores(properties):
        key_count = _choose_key_count(shape, MIN_DOT_SIZE, 1, properties)
        return AttentionTiles(MIN_DOT_SIZE, shape.group_size, key_count, 8, 1)
    row_count = min(max(MAX_TILE_FLOATS // shape.tile_dim, MIN_DOT_SIZE), 64)
    buffer_count = 2 if 90 <= properties.capability < 120 else 1  # if matmuls are asynchronous
    key_count = _choose_key_count(shape, row_count, buffer_count, properties)
    return AttentionTiles(row_count, shape.group_size, key_count, 4, 3)


def choose_decode_tiles(shape: HeadShape, properties: DeviceProperties) -> AttentionTiles:
    if properties.is_interpreted:  # with no splits, a row's bits depend on no other row
        return AttentionTiles(64, shape.group_size, 128, 4, 1)
    # Page addresses take stages of their own, so five stages give two buffers of keys.
    row_count, warp_count, stage_count = MIN_DOT_SIZE, 4 if shape.tile_dim <= 256 else 8, 5
    partial_row_count = min(round_up_to_power_of_two(shape.group_size), row_count)
    if not _has_tensor_cores(properties):
        row_count = partial_row_count = min(partial_row_count, 8)
        warp_count, stage_count = 8, 1
    rows_per_token = round_up(shape.group_size, row_count)
    programs_per_split = shape.kv_head_count * rows_per_token // row_count
    split_count = properties.multiprocessor_count // programs_per_split
    max_tile_rows = MAX_TILE_FLOATS // shape.tile_dim
    return AttentionTiles(
        row_count=row_count,
        rows_per_token=rows_per_token,
        key_count=_choose_key_count(shape, row_count, max(stage_count // 2, 1), properties),
        warp_count=warp_count,
        stage_count=stage_count,
        split_count=min(max(split_count, MIN_SPLIT_COUNT), MAX_SPLIT_COUNT),
        partial_row_count=partial_row_count,
        reduced_split_count=min(max(max_tile_rows // partial_row_count, 1), 16),
    )
