"""A model's own layer for multi-token prediction (arXiv 2412.19437).

From a token and the hidden state that preceded it, the layer predicts the next token. It attends
to its own earlier inputs, so every pass of the model runs its mixer too.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from flashstream.decoder.batch import Batch
from flashstream.decoder.executor import Executor
from flashstream.decoder.inputs import embed_tokens
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.layer import DecoderLayer
from flashstream.decoder.residual import create_branch
from flashstream.planning.workspace import EMBEDDED
from flashstream.store.buffers import Tensor
from flashstream.store.roles import TableRole


class MtpLayer:
    def __init__(self, executor: Executor) -> None:
        self._executor, index = executor, len(executor.model.layers)
        self._layer, self._vectors = DecoderLayer(executor, index), executor.get_vectors(index)
        self._embedding_table = executor.get_table(TableRole.MTP_EMBEDDING, index)
        self._hidden_table = executor.get_table(TableRole.MTP_HIDDEN, index)
        self._output_branch = create_branch(executor, index, "final_norm")

    def _write_hidden(self, y: Tensor, hidden: np.ndarray | None) -> None:
        """Write one row. After a reused prefix there is no `hidden` state, and zeros are used."""
        if hidden is None:
            self._executor.ops.clear(y)
        else:
            self._executor.device.write_array(y.address, hidden)

    def _gather_parent_states(self, batch: Batch) -> None:
        """Copy the hidden state of each token's parent: from this pass, or else from the last."""
        ops, x, parents, row = self._executor.ops, batch.workspace.x, batch.workspace.mtp[0], 0
        self._executor.device.synchronize()
        for span, history in zip(batch.metadata.spans, batch.metadata.histories, strict=True):
            y, count = parents.slice_rows(row, 1), len(span.tokens)
            if history.parent_distance:
                ops.copy(y, x.slice_rows(row - history.parent_distance, 1))
            else:
                parent = span.start - 1, *history.tokens[-1:]
                self._write_hidden(y, span.kv.hidden_states.get(parent))
            if count > 1:
                ops.copy(parents.slice_rows(row + 1, count - 1), x.slice_rows(row, count - 1))
            row += count

    def _run_mixer(self, batch: Batch) -> Tensor:
        """Combine the embeddings with the parents' states, run the mixer, and return the result."""
        executor, workspace = self._executor, batch.workspace
        (parents, x), embedded = workspace.mtp, workspace.carried[EMBEDDED]
        executor.norm_streams(self._vectors["previous_norm"], parents, parents)
        normed = executor.norm(self._vectors, "embedding_norm", embedded, workspace.normed)
        embedded = executor.linear(batch, self._embedding_table, normed, workspace.result)
        for start in range(0, x.width, size := executor.model.hidden_size):
            y = x.slice_columns(start, size)
            executor.linear(batch, self._hidden_table, parents.slice_columns(start, size), y)
            executor.ops.add(y, embedded, 1.0)
        self._layer.run_mixer(batch, x)
        return x

    def update_kv_cache(self, batch: Batch) -> None:
        """Cache the tokens of `batch`, after they have been through the model's own layers."""
        batch.graph.run_on_host(partial(self._gather_parent_states, batch))
        self._run_mixer(batch)

    def save_hidden_states(self, batches: Sequence[Batch]) -> None:
        """Save the states that a sequence may continue from: its last token's and its drafts'."""
        saved: dict[KvCache, dict[tuple[int, ...], np.ndarray]] = {}
        for batch in batches:
            hidden, row = self._executor.read_tensor(batch.workspace.x), 0
            for kv, start, tokens, is_speculative in batch.metadata.spans:
                states = saved[kv] = saved.get(kv, {}) if is_speculative else {}
                for index in range(0 if is_speculative else len(tokens) - 1, len(tokens)):
                    states[start + index, tokens[index]] = hidden[row + index].copy()
                row += len(tokens)
        for kv, states in saved.items():
            kv.set_hidden_states(states)

    def forward(self, batch: Batch, hidden: Sequence[np.ndarray | None]) -> tuple[Tensor, Tensor]:
        """Return the head's input and the next hidden state, for the final rows of `batch`."""
        for row, state in enumerate(hidden):
            self._write_hidden(batch.workspace.mtp[0].slice_rows(row, 1), state)
        embed_tokens(self._executor, batch, batch.workspace.carried[EMBEDDED])
        x = self._run_mixer(batch).slice_last_rows(batch.final_row_count)
        self._layer.run_ffn(batch, x)
        normed = self._output_branch.read_input(batch, x)
        return normed, x if self._executor.model.streams else normed
