"""Mixers, the sublayers that combine information across tokens: attention and its variants."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Rope:
    rotary_dim: int  # rotated dimensions per head
    parameters: Mapping[str, Any] = field(hash=False)  # as transformers' `rope_parameters`
    interleaved: bool = False  # pairs are adjacent dimensions; else `rotary_dim / 2` apart
    position_lag: int = 0  # subtracted from a token's position

    @property
    def short_context(self) -> int | None:
        """The sequence length above which LongRoPE switches to its long factors."""
        if self.parameters["rope_type"] != "longrope":
            return None
        return int(self.parameters["original_max_position_embeddings"])


class RowCacheSpec(NamedTuple):
    """A cache with one row of `width` values for each `tokens_per_row` tokens."""

    width: int
    tokens_per_row: int = 1
    window: int = 0  # only the rows of the last `window` tokens are read; 0 for all


@dataclass(frozen=True)
class Pooling:
    """Pools each complete group of tokens into one row, rotated to the group's first position."""

    output_size: int
    group_size: int  # tokens
    gated: bool = False  # a softmax over gates weights the tokens; else they are averaged
    overlapped: bool = False  # the previous group is pooled too, with separate values and gates

    @property
    def input_size(self) -> int:
        """The input width per token: values, then any gates."""
        return self.output_size * (1 + self.overlapped) * (1 + self.gated)

    def get_cache_specs(self, name: str) -> dict[str, RowCacheSpec]:
        """Return the caches of the pooled rows, and of the inputs of incomplete groups."""
        pooled = {name: RowCacheSpec(self.output_size, self.group_size)}
        if self.group_size == 1:
            return pooled
        window = self.group_size * (1 + self.overlapped) if self.gated else 0
        return pooled | {f"{name}_inputs": RowCacheSpec(self.input_size, window=window)}

    def derive_rope(self, token_rope: Rope) -> Rope:
        return replace(token_rope, position_lag=self.group_size - 1)


@dataclass(frozen=True)
class Indexer:
    """A small attention that selects the `top_k` token groups which each query attends to."""

    head_count: int
    key_pooling: Pooling
    top_k: int
    weighted: bool = False  # each token gives a weight per head; else the heads are equal

    @property
    def query_size(self) -> int:
        return self.head_count * self.key_pooling.output_size

    @property
    def input_size(self) -> int:
        """The width of the key pooling's inputs, then any head weights."""
        return self.key_pooling.input_size + self.head_count * self.weighted

    @property
    def scratch_widths(self) -> dict[str, int]:
        return {"index_queries": self.query_size, "index_keys": self.key_pooling.output_size}

    @property
    def cache_specs(self) -> dict[str, RowCacheSpec]:
        return self.key_pooling.get_cache_specs("index")


class Mixer:
    """The sizes that the planner needs from every mixer."""

    indexer: Indexer | None = None

    @property
    def input_size(self) -> int:
        """The row count of the input projection."""
        raise NotImplementedError

    @property
    def output_size(self) -> int:
        """The column count of the output projection."""
        raise NotImplementedError

    @property
    def scratch_widths(self) -> dict[str, int]:
        """The width of each intermediate tensor between the two projections, by name."""
        return {}

    @property
    def cache_specs(self) -> dict[str, RowCacheSpec]:
        return {}

    @property
    def state_floats(self) -> int:
        """The number of floats in the recurrent state of one sequence."""
        return 0

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return ()

    @property
    def index_top_k(self) -> int:
        """The number of token groups that an indexer selects per query, or 0."""
        return self.indexer.top_k if self.indexer else 0

    def count_multiply_adds(self, context: float) -> float:
        """Return the multiply-adds for one token to attend to `context` tokens."""
        return 0


@dataclass(frozen=True)
class Attention(Mixer):
    head_count: int
    kv_head_count: int
    head_dim: int
    scale: float
    rope: Rope | None = None
    window: int = 0  # tokens that a query attends to, itself included; 0 for all
    gated: bool = False  # each query head has a gate on its output
    values_from_keys: bool = False  # the values are the projected keys, with a separate norm
    kv_layer: int | None = None  # the earlier layer whose keys and values this one reuses
    indexer: Indexer | None = None

    @property
    def kv_size(self) -> int:
        return self.kv_head_count * self.head_dim

    @property
    def input_size(self) -> int:
        """Queries, keys, values, any gates, and any indexer's queries and keys."""
        indexer_size = self.indexer.query_size + self.indexer.input_size if self.indexer else 0
        kv_size = 2 * self.kv_size if self.kv_layer is None else 0
        return self.output_size * (1 + self.gated) + kv_size + indexer_size

    @property
    def output_size(self) -> int:
        return self.head_count * self.head_dim

    @property
    def scratch_widths(self) -> dict[str, int]:
        return {"index_keys": self.indexer.key_pooling.output_size} if self.indexer else {}

    @property
    def cache_specs(self) -> dict[str, RowCacheSpec]:
        """Empty without an indexer, as keys and values are then in the paged KV cache."""
        if not self.indexer:
            return {}
        return {"kv": RowCacheSpec(2 * self.kv_size), **self.indexer.cache_specs}

    @property
    def ropes(self) -> tuple[Rope, ...]:
        if self.rope and self.indexer:
            return self.rope, self.indexer.key_pooling.derive_rope(self.rope)
        return (self.rope,) if self.rope else ()

    def count_multiply_adds(self, context: float) -> float:
        indexer = self.indexer
        max_tokens = indexer.top_k * indexer.key_pooling.group_size if indexer else self.window
        return 2 * self.output_size * min(context, max_tokens or context)


@dataclass(frozen=True)
class LatentAttention(Mixer):
    """Multi-head latent attention: all keys and values derive from one cached latent vector."""

    head_count: int
    query_rank: int  # the size of the queries' latent vector, or 0 if they have none
    latent_size: int
    nope_dim: int  # the query and key dimensions per head that are not rotated
    value_dim: int
    scale: float
    rope: Rope
    indexer: Indexer | None = None
    reuses_selection: bool = False  # it reuses the selection of the last active indexer

    @property
    def query_size(self) -> int:
        return self.head_count * (self.nope_dim + self.rope.rotary_dim)

    @property
    def cached_size(self) -> int:
        return self.latent_size + self.rope.rotary_dim

    @property
    def active_indexer(self) -> Indexer | None:
        return None if self.reuses_selection else self.indexer

    @property
    def input_size(self) -> int:
        """The queries or their latent vector, the cached vector, and any indexer's inputs."""
        indexer_size = self.active_indexer.input_size if self.active_indexer else 0
        return (self.query_rank or self.query_size) + self.cached_size + indexer_size

    @property
    def output_size(self) -> int:
        return self.head_count * self.value_dim

    @property
    def scratch_widths(self) -> dict[str, int]:
        width = self.head_count * self.latent_size
        widths = {"queries": self.query_size, "latent_queries": width, "latent_values": width}
        return widths | (self.active_indexer.scratch_widths if self.active_indexer else {})

    @property
    def cache_specs(self) -> dict[str, RowCacheSpec]:
        index_specs = self.active_indexer.cache_specs if self.active_indexer else {}
        return {"kv": RowCacheSpec(self.cached_size), **index_specs}

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    def count_multiply_adds(self, context: float) -> float:
        key_count = min(context, self.index_top_k or context)
        return self.head_count * (self.cached_size + self.latent_size) * key_count


@dataclass(frozen=True)
class CompressedAttention(Mixer):
    """Attends to a window of tokens and to pooled groups. Each key is also the value."""

    head_count: int
    head_dim: int
    query_rank: int
    window: int
    rope: Rope  # rotates a head's last dimensions
    out_group_count: int  # groups of heads, which are first projected separately
    out_rank: int  # the size of each group's projection
    pooling: Pooling | None = None
    indexer: Indexer | None = None  # without one, it attends to all groups

    @property
    def input_size(self) -> int:
        """The queries' latent vector, the key, and the inputs of any pooling and indexer."""
        sizes = (part.input_size for part in (self.pooling, self.indexer) if part)
        return self.query_rank + self.head_dim + sum(sizes)

    @property
    def output_size(self) -> int:
        return self.out_group_count * self.out_rank

    @property
    def scratch_widths(self) -> dict[str, int]:
        width = self.head_count * self.head_dim
        widths = {"queries": width, "values": width, "pooled_keys": self.head_dim}
        return widths | (self.indexer.scratch_widths if self.indexer else {})

    @property
    def cache_specs(self) -> dict[str, RowCacheSpec]:
        return {
            "kv": RowCacheSpec(self.head_dim, window=self.window),
            **(self.pooling.get_cache_specs("pooled") if self.pooling else {}),
            **(self.indexer.cache_specs if self.indexer else {}),
        }

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope, self.pooling.derive_rope(self.rope)) if self.pooling else (self.rope,)

    def count_multiply_adds(self, context: float) -> float:
        group_count = context / self.pooling.group_size if self.pooling else 0
        key_count = min(context, self.window) + min(group_count, self.index_top_k or group_count)
        return 2 * self.head_count * self.head_dim * key_count
