"""How a mixer, an FFN or the head reads the hidden state, and how its result is added back.

A branch is named after its norm, and so are its other vectors.
"""

from flashstream.architecture import GatedStreams, HyperStreams
from flashstream.decoder.batch import Batch
from flashstream.decoder.executor import Executor
from flashstream.kernels.optional_ops import SinkhornParams
from flashstream.store.buffers import Tensor
from flashstream.store.roles import GATE_ROLES
from flashstream.utils.activations import Activation


class ResidualBranch:
    """A branch of a single residual stream."""

    uses_streamed_weights = False  # whether `read_input` uses weights that may not be resident

    def __init__(self, executor: Executor, layer: int | None, name: str) -> None:
        self._executor, self._name, self._vectors = executor, name, executor.get_vectors(layer)
        norm = executor.model.norm
        self._has_norm = norm.final if name == "final_norm" else norm.pre_norm
        # Whether partial results may be added to the hidden state one by one.
        self.is_additive = not executor.model.streams and f"{name}_after" not in self._vectors

    def _read_input(self, batch: Batch, x: Tensor, gates: Tensor, y: Tensor) -> Tensor:
        """`gates` receives what `add_output` will need."""
        return self._executor.norm(self._vectors, self._name, x, y) if self._has_norm else x

    def read_input(self, batch: Batch, x: Tensor) -> Tensor:
        return self._read_input(batch, x, batch.workspace.stream_gates, batch.workspace.normed)

    def read_input_early(self, batch: Batch, x: Tensor) -> Tensor:
        """As `read_input`, while an earlier branch still needs its own input and gates."""
        workspace = batch.workspace
        return self._read_input(batch, x, workspace.lookahead_stream_gates, workspace.result)

    def add_output(self, batch: Batch, x: Tensor, result: Tensor) -> None:
        executor = self._executor
        if not self.is_additive:
            executor.norm_output(self._vectors[f"{self._name}_after"], result)
        executor.ops.add(x, result, executor.model.residual_scale)
        if not self._has_norm:
            executor.norm(self._vectors, self._name, x, x)


class GatedBranch(ResidualBranch):
    """Its norm's weights are divided by the number of streams, which makes their sum a mean."""

    uses_streamed_weights = True

    def __init__(
        self, executor: Executor, layer: int | None, name: str, spec: GatedStreams
    ) -> None:
        super().__init__(executor, layer, name)
        self._spec, (down, up) = spec, GATE_ROLES[name]
        self._down, self._up = executor.get_table_parts(down, layer), executor.get_table(up, layer)

    def _read_input(self, batch: Batch, x: Tensor, gates: Tensor, y: Tensor) -> Tensor:
        executor, ops, y = self._executor, self._executor.ops, y.slice_rows(0, x.row_count)
        normed, read_gates = (t.slice_rows(0, x.row_count) for t in batch.workspace.stream_scratch)
        executor.norm_streams(self._vectors[self._name], x, normed)
        gates = executor.linear_concat(batch, self._down, normed, gates)
        low_rank = gates.slice_columns(0, self._spec.rank)
        ops.activate(Activation("silu"), low_rank, low_rank)
        ops.gate(normed, executor.linear(batch, self._up, low_rank, read_gates), "sigmoid")
        ops.streams.reduce_streams(normed, None, 0.0, y)
        return y

    def add_output(self, batch: Batch, x: Tensor, result: Tensor) -> None:
        gates = batch.workspace.stream_gates.slice_columns(self._spec.rank, self._spec.count)
        self._executor.ops.streams.add_to_streams(x, result, gates, None)


class HyperBranch(ResidualBranch):
    """One matmul gives its gates: for reading, for writing, and for mixing the streams."""

    def __init__(
        self, executor: Executor, layer: int | None, name: str, spec: HyperStreams
    ) -> None:
        super().__init__(executor, layer, name)
        self._count = spec.count
        self._sinkhorn = SinkhornParams(spec.sinkhorn_iterations, spec.epsilon)

    def _read_input(self, batch: Batch, x: Tensor, gates: Tensor, y: Tensor) -> Tensor:
        executor, vectors, name = self._executor, self._vectors, self._name
        scratch, y = batch.workspace.stream_scratch[0], y.slice_rows(0, x.row_count)
        normed = executor.norm(executor.get_vectors(), "streams_norm", x, scratch)
        gates = executor.project(batch, vectors[f"{name}_gates"], normed, gates)
        executor.ops.scale(gates, vectors[f"{name}_gate_scales"])
        executor.ops.add_bias(gates, vectors[f"{name}_gate_biases"])
        executor.ops.streams.reduce_streams(x, gates, self._sinkhorn.epsilon, y)
        return executor.norm(vectors, name, y, y)

    def add_output(self, batch: Batch, x: Tensor, result: Tensor) -> None:
        count = self._count
        gates = batch.workspace.stream_gates.slice_columns(count, count + count * count)
        self._executor.ops.streams.add_to_streams(x, result, gates, self._sinkhorn)


def create_branch(executor: Executor, layer: int | None, name: str) -> ResidualBranch:
    match executor.model.streams:
        case GatedStreams() as streams:
            return GatedBranch(executor, layer, name, streams)
        case HyperStreams() as streams:
            return HyperBranch(executor, layer, name, streams)
    return ResidualBranch(executor, layer, name)
