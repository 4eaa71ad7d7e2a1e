"""One decoder layer: an optional n-gram embedding, a mixer and an FFN."""

from functools import partial

from flashstream.architecture import DenseFfn, RoutedFfn
from flashstream.decoder.batch import Batch
from flashstream.decoder.executor import Executor
from flashstream.decoder.ffn import FfnBlock, FullFfn, SparseFfn
from flashstream.decoder.mixers import create_mixer
from flashstream.decoder.mixture import MixtureFfn
from flashstream.decoder.ngrams import NgramEmbedder
from flashstream.planning.workspace import LAYER_EMBEDDINGS
from flashstream.store.buffers import Tensor
from flashstream.store.roles import TableRole


def _create_ffn(executor: Executor, layer: int, spec: DenseFfn | RoutedFfn) -> FfnBlock:
    skipping = executor.plan.skipping
    if isinstance(spec, RoutedFfn):
        return MixtureFfn(executor, layer, spec, skipping.experts.get(layer))
    if layer in skipping.neurons and not executor.is_draft:
        return SparseFfn(executor, layer, spec, skipping.neurons[layer].predictor)
    return FullFfn(executor, layer, spec)


class DecoderLayer:
    def __init__(self, executor: Executor, layer: int) -> None:
        spec = executor.model.all_layers[layer]
        self._executor, self._layer, self._vectors = executor, layer, executor.get_vectors(layer)
        self.ngrams = NgramEmbedder(executor, layer, spec.ngrams) if spec.ngrams else None
        self._mixer = create_mixer(executor, layer, spec.mixer) if spec.mixer else None
        self.ffn = _create_ffn(executor, layer, spec.ffn) if spec.ffn else None

    def run_mixer(self, batch: Batch, x: Tensor) -> None:
        """`x` has all the rows of `batch`."""
        if self.ngrams:
            self.ngrams(batch, x)
        if self._mixer:
            self._mixer(batch, x)

    def _add_layer_embedding(self, batch: Batch, x: Tensor, ffn: FfnBlock) -> None:
        executor, workspace, layer = self._executor, batch.workspace, self._layer
        size = executor.model.embedding.per_layer_size
        embeddings = workspace.carried[LAYER_EMBEDDINGS].slice_last_rows(x.row_count)
        gate = executor.get_table(TableRole.LAYER_GATE, layer)
        out = executor.get_table(TableRole.LAYER_OUT, layer)
        gated = executor.linear(batch, gate, x, workspace.layer_projection)
        executor.ops.activate(ffn.activation, gated, gated)
        executor.ops.gate(gated, embeddings.slice_columns(layer * size, size), "plain")
        result = executor.linear(batch, out, gated, workspace.result)
        executor.norm_output(self._vectors["layer_embedding_norm"], result)
        executor.ops.add(x, result, 1.0)

    def _run_ffn(self, batch: Batch, x: Tensor, ffn: FfnBlock, next_ffn: FfnBlock | None) -> None:
        executor = self._executor
        if next_ffn:
            next_ffn.prefetch_weights(batch, x)
        ffn(batch, x)
        if executor.model.embedding.per_layer_size:
            self._add_layer_embedding(batch, x, ffn)
        if scale := self._vectors.get("layer_scale"):
            executor.ops.scale(x, scale)
        executor.device.submit()
        executor.weights.prefetcher.start_prefetch()

    def run_ffn(self, batch: Batch, x: Tensor, next_ffn: FfnBlock | None = None) -> None:
        """`x` has the last rows of `batch`. `next_ffn` first uses it to prefetch its weights."""
        if not (self.ffn and x.row_count):
            return
        step = partial(self._run_ffn, batch, x, self.ffn, next_ffn)
        if self.ffn.needs_host_selection or (next_ffn and next_ffn.needs_host_selection):
            batch.graph.run_on_host(step)
        else:
            step()
