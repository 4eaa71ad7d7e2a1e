"""What a batch's tokens and positions contribute to the workspace, before the first layer."""

from collections.abc import Sequence

import numpy as np

from flashstream.architecture import Architecture
from flashstream.decoder.batch import Batch
from flashstream.decoder.executor import Executor
from flashstream.planning.workspace import EMBEDDED, LAYER_EMBEDDINGS, QUERY_SCALES, ROUTES
from flashstream.store.buffers import Tensor
from flashstream.store.roles import TableRole
from flashstream.streaming.selectors.rows import RowLookup
from flashstream.streaming.weights import BoundTable

_CARRIED_TABLES = {LAYER_EMBEDDINGS: TableRole.LAYER_EMBEDDINGS, ROUTES: TableRole.ROUTES}


def _start_lookup(executor: Executor, role: TableRole, rows: Sequence[int]) -> RowLookup:
    return executor.weights.start_row_lookup(executor.get_table(role), rows)


def _finish_lookup(lookup: RowLookup, y: Tensor, scale: float = 1.0) -> None:
    lookup.embed(scale, lambda index: y.slice_rows(index, 1))


def _get_embedding_table(executor: Executor) -> BoundTable:
    is_tied = executor.model.embedding.tied
    return executor.get_table(TableRole.HEAD if is_tied else TableRole.EMBEDDING)


def _finish_token_lookup(executor: Executor, batch: Batch, lookup: RowLookup, y: Tensor) -> None:
    embedding = executor.model.embedding
    embedded = batch.workspace.embedded.slice_rows(0, y.row_count)
    _finish_lookup(lookup, embedded if embedding.projected_size else y, embedding.scale)
    if embedding.projected_size:
        executor.linear(batch, executor.get_table(TableRole.PROJECT_IN), embedded, y)
    if "embedding_norm" in (vectors := executor.get_vectors()):
        executor.norm(vectors, "embedding_norm", y, y)


def embed_tokens(executor: Executor, batch: Batch, y: Tensor) -> None:
    """Write only the token embeddings of `batch` to `y`."""
    table = _get_embedding_table(executor)
    lookup = executor.weights.start_row_lookup(table, batch.metadata.tokens)
    _finish_token_lookup(executor, batch, lookup, y)


def _split_streams(model: Architecture, x: Tensor) -> list[Tensor]:
    return x.split_columns(*[model.hidden_size] * (model.residual_size // model.hidden_size))


def embed_draft_token(executor: Executor, batch: Batch, token: int, y: Tensor) -> None:
    """Write the embedding of `token` to each stream of `y`, without waiting for queued launches.

    The launches of all earlier lookups must have run.
    """
    table, (x, *other_streams) = _get_embedding_table(executor), _split_streams(executor.model, y)
    lookup = executor.weights.start_row_lookup(table, [token], is_buffer_idle=True)
    _finish_token_lookup(executor, batch, lookup, x)
    for copy in other_streams:
        executor.ops.copy(copy, x)


def write_positions(executor: Executor, batch: Batch) -> None:
    """Write the RoPE angles of the tokens of `batch`, and any factors on their queries."""
    positions, spans = batch.metadata.positions, batch.metadata.spans
    is_long = [int(span.kv.uses_long_rope) for span in spans for _ in span.tokens]
    for rope, rotary in executor.rotary_embeddings.items():
        if len(positions) == 1:
            angles = rotary.get_token_cos_sin(positions[0] - rope.position_lag, is_long[0])
        else:
            angles = rotary.compute_cos_sin(np.array(positions) - rope.position_lag, is_long)
        executor.device.write_array(batch.workspace.angles[rope], angles)
    for page_angles in executor.page_angles.values():
        for kv, start, tokens, _ in spans:
            page_angles.extend_to(start + len(tokens), int(kv.uses_long_rope))
    if scaling := executor.model.query_scaling:
        y = batch.workspace.carried[QUERY_SCALES]
        scales = 1 + scaling.rate * np.log1p(np.array(positions) // scaling.period)
        executor.device.write_array(y.address, scales.astype(np.float32).repeat(y.stride // 4))


def _embed_for_layers(executor: Executor, batch: Batch, lookup: RowLookup, x: Tensor) -> None:
    """Give each layer (its part of the token's row + a projection of `x`) / sqrt(2)."""
    model, y = executor.model, batch.workspace.carried[LAYER_EMBEDDINGS]
    table = executor.get_table(TableRole.LAYER_PROJECTION)
    projected = executor.linear(batch, table, x, batch.workspace.layer_projection)
    # Scaling epsilon is equivalent to dividing the projection by sqrt(hidden_size) first.
    weight = executor.get_vectors()["layer_projection_norm"]
    executor.ops.norm(projected, weight, model.norm.epsilon * model.hidden_size, False, projected)
    _finish_lookup(lookup, y, (model.embedding.per_layer_size / 2) ** 0.5)
    executor.ops.add(y, projected, 0.5**0.5)


def embed_batch(executor: Executor, batch: Batch) -> None:
    """Write the hidden state of `batch`, and whatever else its tokens carry to the layers."""
    model, workspace, metadata = executor.model, batch.workspace, batch.metadata
    x, *other_streams = _split_streams(model, workspace.x)
    roles = (item for item in _CARRIED_TABLES.items() if item[0] in workspace.carried)
    lookups = {name: _start_lookup(executor, role, metadata.tokens) for name, role in roles}
    embed_tokens(executor, batch, x)
    if model.embedding.learned_positions:
        rows = [position + model.embedding.position_offset for position in metadata.positions]
        _finish_lookup(_start_lookup(executor, TableRole.POSITIONS, rows), workspace.normed)
        executor.ops.add(x, workspace.normed, 1.0)
    for copy in (*other_streams, *filter(None, [workspace.carried.get(EMBEDDED)])):
        executor.ops.copy(copy, x)
    if lookup := lookups.get(LAYER_EMBEDDINGS):
        _embed_for_layers(executor, batch, lookup, x)
    if lookup := lookups.get(ROUTES):
        _finish_lookup(lookup, workspace.carried[ROUTES])
