"""The one decoder. A pass takes spans of tokens, and serves prefill, decode and drafts alike."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice

import numpy as np

from flashstream.architecture import Architecture
from flashstream.decoder.batch import Batch, BatchMetadata, include_tail, publish_spans
from flashstream.decoder.executor import Executor
from flashstream.decoder.gpu_expert_dispatch import enable_prediction
from flashstream.decoder.graph import PassGraph
from flashstream.decoder.inputs import embed_batch, write_positions
from flashstream.decoder.kv_allocator import KvAllocator
from flashstream.decoder.layer import DecoderLayer
from flashstream.decoder.mixture import MixtureFfn
from flashstream.decoder.mtp import MtpLayer
from flashstream.decoder.next_token import create_next_token_prefetcher
from flashstream.decoder.probe import NO_PROBE, Probe
from flashstream.decoder.residual import create_branch
from flashstream.decoder.spans import Span, get_last_tokens, get_span_histories, split_into_batches
from flashstream.errors import FlashStreamError
from flashstream.kernels.device import Device
from flashstream.planning import workspace
from flashstream.planning.layer_major import PassShape, plan_layer_major_pass
from flashstream.planning.plan import Plan
from flashstream.planning.workspace import MAX_GRAPH_TOKENS, MAX_GRAPHS, MAX_PASS_TOKENS
from flashstream.store.buffers import Tensor
from flashstream.store.layouts import get_even_split_size
from flashstream.store.roles import TableRole
from flashstream.streaming.pass_memory import PassMemory
from flashstream.streaming.weights import Weights

ALL_OUTPUTS = MAX_PASS_TOKENS

LayerCallback = Callable[[int], None]


class PassAborted(Exception):
    """Raised from `on_layer`, it ends a layer-major pass and leaves the cached weights valid."""


class NumericOverflow(FlashStreamError):
    """A pass produced NaN or infinity."""


@dataclass(frozen=True)
class Resources:
    """What a model and its draft share."""

    plan: Plan
    device: Device
    weights: Weights
    pools: KvAllocator
    memory: PassMemory


class Decoder:
    def __init__(self, model: Architecture, resources: Resources, is_draft: bool = False) -> None:
        self.architecture, self.resources, self.plan = model, resources, resources.plan
        self.device, self.weights = resources.device, resources.weights
        self.pools, self.memory = resources.pools, resources.memory
        self.executor = executor = Executor(model, self.plan, self.weights, self.device, is_draft)
        self.pass_count = 0
        self._get_workspace = lru_cache(64)(partial(workspace.Workspace, model))
        self._get_max_tokens = lru_cache(64)(partial(workspace.compute_max_tokens, model))
        self._create_graph = partial(PassGraph, self.device, self.weights.prefetcher.stats)
        self._eager = self._create_graph()  # never captures
        self._graphs: dict[tuple, PassGraph] = {}  # the most recently used is last
        self._graph_metadata = BatchMetadata(MAX_GRAPH_TOKENS)  # shared by all of `_graphs`
        self._layers = [DecoderLayer(executor, layer) for layer in range(len(model.layers))]
        self._output_branch = create_branch(executor, None, "final_norm")
        self._mtp = model.mtp_layer and MtpLayer(executor)
        self.ffns = [layer.ffn for layer in self._layers]
        dispatchers = [ffn.dispatcher for ffn in self.ffns if isinstance(ffn, MixtureFfn)]
        self.expert_predictor = enable_prediction(executor, dispatchers)
        self.next_token_prefetcher = create_next_token_prefetcher(executor, self.expert_predictor)
        orders = [len(layer.ngrams.multipliers) for layer in model.layers if layer.ngrams]
        self._lookback = max(orders, default=bool(self._mtp))  # tokens read before each span

    def get_pass_bytes(self, token_count: int, output_count: int) -> int:
        return self._get_workspace(token_count, output_count).nbytes

    def get_max_pass_tokens(self, output_count: int = 1) -> int:
        """Return the longest pass with up to `output_count` logits whose workspace fits."""
        available_bytes = self.memory.get_available_bytes(self.pools.bottom)
        return self._get_max_tokens(output_count, available_bytes)

    def plan_layer_major_pass(self, token_count: int) -> PassShape | None:
        """Plan a pass for as many of `token_count` tokens as fit; None if that gains nothing."""
        available = self.memory.get_available_bytes(self.pools.bottom)
        top = self.pools.bottom - self.device.memory.start
        return plan_layer_major_pass(self.plan, self.architecture, token_count, top, available)

    def evict_displaced_weights(self) -> None:
        """Between passes, evict the weights that new KV pages or a new reservation displace."""
        try:
            self.memory.allocate_workspace(self.pools.bottom, 0)
        except BaseException:
            self.weights.recover(is_cache_valid=False)
            raise

    def _prepare_batches(
        self, spans: Sequence[Span], output_count: int, probe: Probe, shape: PassShape
    ) -> list[Batch]:
        """Allocate the workspace, split `spans` into batches, and fill their metadata."""
        total = shape.token_count
        size = get_even_split_size(total, shape.batch_token_count)
        nbytes = self._get_workspace(size, output_count, 0, total).nbytes
        start = self.memory.allocate_workspace(self.pools.bottom, shape.slot_bytes + nbytes)
        temporary_memory = range(start, start + shape.slot_bytes)
        self.weights.start_pass(total, temporary_memory, shape.prefetch_slot_count)
        is_short = size == total <= MAX_GRAPH_TOKENS

        def create_batch(spans: Sequence[Span], start_row: int) -> Batch:
            row_count = sum(len(span.tokens) for span in spans)
            tensors = self._get_workspace(row_count, output_count, start + shape.slot_bytes, total)
            if size < total or start_row:
                tensors = tensors.slice_batch(start_row)
            metadata = self._graph_metadata if is_short else BatchMetadata(len(spans))
            metadata.fill(spans, tensors.scratch_state)
            batch = Batch(metadata, tensors, probe, self._eager)
            write_positions(self.executor, batch)
            return batch

        batches = [create_batch(s, n * size) for n, s in enumerate(split_into_batches(spans, size))]
        last = batches[-1]
        last.final_row_count = row_count = max(output_count, 1)
        if self.architecture.has_shared_kv and total > MAX_GRAPH_TOKENS:
            tail_spans = get_last_tokens(last.metadata.spans, row_count)
            last.tail = create_batch(tail_spans, total - row_count)
            last.tail.final_row_count = row_count
        return batches

    def _prepare_history(self, batches: Sequence[Batch]) -> None:
        """Record the tokens and the state that each span continues from, and publish the spans."""
        spans = [span for batch in batches for span in batch.metadata.spans]
        histories = iter(get_span_histories(spans, self._lookback) if self._lookback else ())
        for batch in batches:
            batch.metadata.histories = list(islice(histories, len(batch.metadata.spans)))
            if self.architecture.is_recurrent:
                batch.metadata.assign_states()
        publish_spans(self.device, batches, batches[0].metadata is self._graph_metadata)

    @contextmanager
    def _begin_pass(
        self, spans: Sequence[Span], output_count: int, probe: Probe, shape: PassShape | None = None
    ) -> Iterator[list[Batch]]:
        for span in spans:
            span.kv.prepare_write(span.start, span.start + len(span.tokens))
        total = sum(len(span.tokens) for span in spans)
        try:
            shape = replace(shape, token_count=total) if shape else PassShape(total, total)
            yield self._prepare_batches(spans, output_count, probe, shape)
        except BaseException as error:
            self.weights.recover(is_cache_valid=isinstance(error, PassAborted | NumericOverflow))
            for span in spans:  # a state may have been advanced in only some layers
                span.kv.roll_back()
            raise

    def forward(
        self,
        spans: Sequence[Span],
        output_count: int,
        on_layer: LayerCallback | None = None,
        probe: Probe = NO_PROBE,
        shape: PassShape | None = None,
    ) -> np.ndarray:
        """Return the logits of the last `output_count` tokens, valid until the next pass.

        With a `shape` from `plan_layer_major_pass`, `output_count` is at most 1.
        """
        self.pass_count += 1
        with self._begin_pass(spans, output_count, probe, shape) as batches:
            self._prepare_history(batches)
            token_count = sum(len(batch.metadata.tokens) for batch in batches)
            predicts = not probe.router_biases and self.weights.experts.should_prefetch(token_count)
            is_resident = self.weights.dense.all_resident
            for batch in include_tail(batches):
                batch.predicts_experts, batch.all_dense_resident = predicts, is_resident
            for layer in self._layers:
                if layer.ngrams:
                    layer.ngrams.start_lookup(batches[0])
            for batch in batches:
                embed_batch(self.executor, batch)
            is_short = batches[0].metadata is self._graph_metadata
            if is_short and is_resident and probe is NO_PROBE and not on_layer:
                self._run_graph(batches[0], output_count)
            else:
                self._run_layers(batches, output_count, on_layer)
            if self._mtp:
                self._mtp.save_hidden_states(batches)
            logits = self._read_logits(batches[-1])
            if not self.executor.is_draft:
                self.weights.experts.end_pass(token_count)
        for span in spans:
            span.kv.commit_tokens(span.start, span.tokens)
        for span in spans:
            if span.is_speculative and span.kv.is_recurrent:
                span.kv.roll_back()  # to its last kept state
        return logits

    def forward_mtp(
        self, spans: Sequence[Span], hidden: Sequence[np.ndarray | None], output_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run only the layer for multi-token prediction, on tokens past their sequences' ends.

        `hidden` has the state before each token. Returns the last tokens' logits and states.
        """
        assert self._mtp
        with self._begin_pass(spans, output_count, NO_PROBE) as (batch,):
            publish_spans(self.device, [batch], batch.metadata is self._graph_metadata)
            normed, states = self._mtp.forward(batch, hidden)
            self._run_head(batch, normed)
            return self._read_logits(batch), self.executor.read_tensor(states).copy()

    def forward_layer(
        self, span: Span, layer: int, state: np.ndarray | None, probe: Probe
    ) -> np.ndarray:
        """Return the hidden state after `layer`, from `state` or else from the embeddings."""
        with self._begin_pass([span], 0, probe) as (batch,):
            self._prepare_history([batch])
            if state is None:
                embed_batch(self.executor, batch)
            else:
                self.executor.read_tensor(batch.workspace.x)[:] = state
            self._layers[layer].run_mixer(batch, x := batch.workspace.x)
            self._layers[layer].run_ffn(batch, x)
            return self._read_results(x).copy()

    def _run_graph(self, batch: Batch, output_count: int) -> None:
        """Replay the graph for the shape of `batch`, or run the layers and capture one."""
        # `x` has the token count, and the workspace's address, which new KV pages lower.
        modes = batch.predicts_experts, self.device.is_repeatable
        key = batch.workspace.x, len(batch.span_slots), output_count, *modes
        batch.graph = self._graphs.pop(key) if key in self._graphs else self._create_graph()
        batch.graph.run(partial(self._run_layers, [batch], output_count, None))
        # Host steps refer to `batch`. A reference cycle would delay freeing an evicted graph.
        self._graphs[key], batch.graph = batch.graph, self._eager
        # Attention has launches for each span, so a graph of many spans takes the memory of two.
        while sum(1 + (2 * key[1] > MAX_GRAPH_TOKENS) for key in self._graphs) > MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]

    def _run_layer(self, index: int, batch: Batch) -> None:
        layer, stateful_count = self._layers[index], self.architecture.stateful_layer_count
        if index >= stateful_count:
            if not batch.final_row_count:
                return
            batch = batch.tail or batch
        layer.run_mixer(batch, x := batch.workspace.x)
        if index + 1 >= stateful_count:
            x = x.slice_last_rows(batch.final_row_count)
        layer.run_ffn(batch, x, self.ffns[index + 1] if index + 1 < len(self.ffns) else None)

    def _run_layers(
        self, batches: list[Batch], output_count: int, on_layer: LayerCallback | None
    ) -> None:
        """Launch the layers and the head. A replay does not call this."""
        for index in range(len(self._layers)):
            if self.expert_predictor:
                self.expert_predictor.predict(batches, index)
            with self.weights.dense.retain_tables() if len(batches) > 1 else nullcontext():
                for batch in batches:
                    self._run_layer(index, batch)
                    if on_layer:
                        self.device.synchronize()
                        on_layer(index)
        # Multi-token prediction takes a single stream after the last norm, and several before it.
        executor, is_normed = self.executor, self._mtp and not self.architecture.streams
        if self._mtp:
            for batch in batches:
                x = batch.workspace.x
                if is_normed:
                    executor.norm(executor.get_vectors(), "final_norm", x, x)
                self._mtp.update_kv_cache(batch)
        if output_count:
            x = (batch := batches[-1]).workspace.x.slice_last_rows(output_count)
            self._run_head(batch, x if is_normed else self._output_branch.read_input(batch, x))

    def _run_head(self, batch: Batch, x: Tensor) -> None:
        executor, tensors = self.executor, batch.workspace
        if self.architecture.embedding.projected_size:
            table = executor.get_table(TableRole.PROJECT_OUT)
            x = executor.linear(batch, table, x, tensors.embedded)
        table = executor.get_table(TableRole.HEAD)
        if self.next_token_prefetcher and batch.predicts_experts and batch.all_dense_resident:
            self.next_token_prefetcher.run_head(batch, table, x)
        else:
            executor.linear(batch, table, x, tensors.logits)

    def _read_results(self, tensor: Tensor) -> np.ndarray:
        """Return `tensor`, if its weights were intact. Kernels turn an overflow into NaN."""
        results = self.executor.read_tensor(tensor)
        self.weights.cache.reads.finish_pass()
        if results.size and not (np.isfinite(results.min()) and np.isfinite(results.max())):
            cause = "an activation overflows float32"
            if self.plan.options.kv_bits == 16:
                cause = (
                    "a key or value overflows the float16 KV cache, whose limit is 65,504 "
                    f"(--kv-bits 8 has no such limit), or {cause}"
                )
            subject = "draft model" if self.executor.is_draft else "model"
            raise NumericOverflow(f"the {subject}'s results are not finite: {cause}")
        return results

    def _read_logits(self, batch: Batch) -> np.ndarray:
        model = self.architecture
        logits = self._read_results(batch.workspace.logits)
        if model.logit_cap:
            logits *= model.logit_scale / model.logit_cap
            np.multiply(np.tanh(logits, out=logits), model.logit_cap, out=logits)
        elif model.logit_scale != 1:
            logits *= model.logit_scale
        return logits
