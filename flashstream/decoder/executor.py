"""A model's bound weights, and the steps that its mixers, FFNs and head are built from."""

from collections.abc import Sequence
from itertools import count, takewhile

import numpy as np

from flashstream.architecture import Architecture, Rope
from flashstream.decoder.batch import Batch
from flashstream.decoder.biases import PageAngles
from flashstream.decoder.rope import RotaryEmbedding
from flashstream.kernels.device import Device
from flashstream.kernels.optional_ops import Handle
from flashstream.planning.plan import Plan
from flashstream.store.buffers import Tensor
from flashstream.store.roles import TableKey, TableRole
from flashstream.streaming.weights import BoundTable, Weights

Vectors = dict[str, Handle]  # a layer's norms, biases and router


class Executor:
    """Holds no state of a pass: that is in the `Batch` that layers are called with."""

    def __init__(
        self, model: Architecture, plan: Plan, weights: Weights, device: Device, is_draft: bool
    ) -> None:
        self.model, self.plan, self.is_draft = model, plan, is_draft
        self.weights, self.device, self.ops = weights, device, device.ops
        self.rotary_embeddings = {rope: RotaryEmbedding(rope) for rope in model.ropes}
        self.page_angles: dict[Rope, PageAngles] = {}  # added by the layers that need them

    def find_table(
        self, role: TableRole, layer: int | None = None, part: int = 1
    ) -> BoundTable | None:
        return self.weights.find_table(TableKey(role, layer, part, self.is_draft))

    def get_table(self, role: TableRole, layer: int | None = None) -> BoundTable:
        return self.weights[TableKey(role, layer, draft=self.is_draft)]

    def get_table_parts(self, role: TableRole, layer: int | None) -> list[BoundTable]:
        """Return the tables of a matrix whose rows differ in their encoding."""
        tables = (self.find_table(role, layer, part) for part in count(1))
        return [*filter(None, takewhile(bool, tables))]

    def get_vectors(self, layer: int | None = None) -> Vectors:
        table = self.find_table(TableRole.VECTORS, layer)
        return table.matrices if table else {}

    def read_tensor(self, x: Tensor) -> np.ndarray:
        """Wait for the queued launches, and return the values of `x`."""
        values = self.device.read_bytes(x.address, x.row_count * x.stride).view(np.float32)
        return values.reshape(x.row_count, x.stride // 4)[:, : x.width]

    def linear(
        self, batch: Batch, table: BoundTable, x: Tensor, y: Tensor, bias: Handle = None
    ) -> Tensor:
        """Return x @ table.T + bias, in the memory of `y`. The table is streamed if need be."""
        matrix = table.matrices["rows"]
        chunk_rows, width = matrix.layout.vectors_per_chunk, matrix.layout.vector_count
        y = Tensor(y.address, x.row_count, width, y.stride)
        packed = self.ops.pack_input(x, matrix, batch.workspace.packed)
        for start, end in self.weights.stream_chunk_ranges(table):
            self.ops.matmul(matrix, packed, y, start * chunk_rows, min(end * chunk_rows, width))
        if bias:
            self.ops.add_bias(y, bias)
        return y

    def linear_concat(
        self, batch: Batch, tables: Sequence[BoundTable], x: Tensor, y: Tensor
    ) -> Tensor:
        """As `linear`, with the outputs of `tables` side by side."""
        width = 0
        for table in tables:
            width += self.linear(batch, table, x, y.slice_columns(width, 0)).width
        return Tensor(y.address, x.row_count, width, y.stride)

    def project(self, batch: Batch, matrix: Handle, x: Tensor, y: Tensor) -> Tensor:
        """As `linear`, for a resident `matrix` among a layer's vectors."""
        y = Tensor(y.address, x.row_count, matrix.layout.vector_count, y.stride)
        packed = self.ops.pack_input(x, matrix, batch.workspace.packed)
        self.ops.matmul(matrix, packed, y, 0, y.width)
        return y

    def norm(self, vectors: Vectors, name: str, x: Tensor, y: Tensor) -> Tensor:
        """Apply the model's kind of norm with the weight `name` and any bias, into `y`."""
        norm, y = self.model.norm, y.slice_rows(0, x.row_count)
        self.ops.norm(x, vectors[name], norm.epsilon, norm.centred, y)
        if bias := vectors.get(f"{name}_bias"):
            self.ops.add_bias(y, bias)
        return y

    def norm_streams(self, weight: Handle, x: Tensor, y: Tensor) -> None:
        """Apply an RMS norm to each residual stream of `x`."""
        self.ops.norm(x, weight, self.model.norm.epsilon, False, y, self.model.hidden_size)

    def norm_output(self, weight: Handle, result: Tensor) -> None:
        norm = self.model.norm
        self.ops.norm(result, weight, norm.output_epsilon or norm.epsilon, norm.centred, result)
