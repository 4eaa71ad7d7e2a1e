"""Table roles. A table's name on disk encodes its role, and only this module handles
those names.
"""

import re
from enum import StrEnum
from typing import NamedTuple

_NAME = re.compile(r"(?:layers/(\d+)/)?([a-z_]+?)(?:_(\d+))?")


class TableRole(StrEnum):
    TOKENIZER = "tokenizer"
    EMBEDDING = "embedding"
    POSITIONS = "positions"
    PROJECT_IN = "project_in"
    PROJECT_OUT = "project_out"
    HEAD = "head"
    VECTORS = "vectors"  # norms, biases, a router: a layer's, or those after the last layer

    LAYER_EMBEDDINGS = "layer_embeddings"  # a token's row has one for each layer
    LAYER_PROJECTION = "layer_projection"  # projects the main embedding to their other halves
    ROUTES = "routes"  # a token's experts, in the layers that hash it

    NGRAMS = "ngrams"
    NGRAM_IN = "ngram_in"  # keys, then values
    MTP_EMBEDDING = "mtp_embedding"  # MTP's input projection: the half for the token's embedding
    MTP_HIDDEN = "mtp_hidden"  # and the half for the previous hidden state

    # The gates of several residual streams: before a mixer, an FFN and the head.
    MIXER_GATES_DOWN = "mixer_gates_down"
    MIXER_GATES_UP = "mixer_gates_up"
    FFN_GATES_DOWN = "ffn_gates_down"
    FFN_GATES_UP = "ffn_gates_up"
    HEAD_GATES_DOWN = "head_gates_down"
    HEAD_GATES_UP = "head_gates_up"

    QKV = "qkv"  # a mixer's input
    QUERIES = "queries"  # from their latent vector
    INDEX_QUERIES = "index_queries"  # an indexer's, from the same
    LATENT_QUERIES = "latent_queries"  # each head's query, to the space of the cached vector
    LATENT_VALUES = "latent_values"  # and each head's result, back from it
    OUT_GROUPS = "out_groups"  # each group of heads by itself, before OUT
    OUT = "out"
    FFN = "ffn"
    FFN_SCALES = "ffn_scales"
    FFN_ORDER = "ffn_order"
    FFN_GATE = "ffn_gate"  # only in memory: a copy of the rows that determine ReLU activity
    EXPERTS = "experts"
    SHARED_UP = "shared_up"
    SHARED_DOWN = "shared_down"
    LAYER_GATE = "layer_gate"  # on the layer's own embedding of a token
    LAYER_OUT = "layer_out"

    PREDICTOR_IN = "predictor_in"
    PREDICTOR_OUT = "predictor_out"
    PREDICTOR_BIAS = "predictor_bias"
    STATISTICS = "statistics"
    CONTRIBUTIONS = "contributions"


_EMBEDDING_ROLES = TableRole.EMBEDDING, TableRole.POSITIONS, TableRole.LAYER_EMBEDDINGS
# Tables that are looked up by token, a row at a time.
LOOKUP_ROLES = (*_EMBEDDING_ROLES, TableRole.ROUTES, TableRole.NGRAMS)

# Tables that every token reads in full, in order of use.
BEFORE_LAYERS = TableRole.PROJECT_IN, TableRole.LAYER_PROJECTION
BEFORE_FFN = (
    TableRole.MTP_EMBEDDING,
    TableRole.MTP_HIDDEN,
    TableRole.NGRAM_IN,
    TableRole.MIXER_GATES_DOWN,
    TableRole.MIXER_GATES_UP,
    TableRole.QKV,
    TableRole.QUERIES,
    TableRole.INDEX_QUERIES,
    TableRole.LATENT_QUERIES,
    TableRole.LATENT_VALUES,
    TableRole.OUT_GROUPS,
    TableRole.OUT,
    TableRole.FFN_GATES_DOWN,
    TableRole.FFN_GATES_UP,
    TableRole.SHARED_UP,
    TableRole.SHARED_DOWN,
)
FROM_FFN = TableRole.FFN, TableRole.LAYER_GATE, TableRole.LAYER_OUT
_HEAD_GATES = TableRole.HEAD_GATES_DOWN, TableRole.HEAD_GATES_UP
AFTER_LAYERS = (*_HEAD_GATES, TableRole.PROJECT_OUT, TableRole.HEAD)

# By the name of their branch's norm.
GATE_ROLES = {
    "attention_norm": (TableRole.MIXER_GATES_DOWN, TableRole.MIXER_GATES_UP),
    "ffn_norm": (TableRole.FFN_GATES_DOWN, TableRole.FFN_GATES_UP),
    "final_norm": (TableRole.HEAD_GATES_DOWN, TableRole.HEAD_GATES_UP),
}


class TableKey(NamedTuple):
    """Identifies a table within a model."""

    role: TableRole
    layer: int | None = None
    segment: int = 1  # a matrix continues in the next segment where its encoding changes
    draft: bool = False  # only in memory: distinguishes a draft model's tables

    @classmethod
    def parse(cls, name: str) -> "TableKey":
        if not (match := _NAME.fullmatch(name)):
            raise ValueError(f"{name!r:.80} is not a valid table name")
        layer, role, segment = match.groups()
        return cls(TableRole(role), None if layer is None else int(layer), int(segment or 1))

    @property
    def name(self) -> str:
        prefix = "draft/" * self.draft + ("" if self.layer is None else f"layers/{self.layer}/")
        return prefix + self.role + (f"_{self.segment}" if self.segment > 1 else "")
