"""The input and output projections that all mixers share."""

from flashstream import architecture as specs
from flashstream.decoder.batch import Batch
from flashstream.decoder.executor import Executor
from flashstream.decoder.residual import create_branch
from flashstream.store.buffers import Tensor
from flashstream.store.roles import TableRole


class MixerBlock:
    """Adds its output to the hidden state."""

    def __init__(self, executor: Executor, layer: int, spec: specs.Mixer) -> None:
        self._executor, self._ops = executor, executor.ops
        self._layer, self._vectors = layer, executor.get_vectors(layer)
        self._input_tables = executor.get_table_parts(TableRole.QKV, layer)
        self._output_table = executor.get_table(TableRole.OUT, layer)
        self._branch = create_branch(executor, layer, "attention_norm")
        self._spec_index = executor.model.distinct_mixers.index(spec)
        self._input_size, self._output_size = spec.input_size, spec.output_size

    def _mix_tokens(self, batch: Batch, qkv: Tensor, y: Tensor) -> None:
        raise NotImplementedError

    def __call__(self, batch: Batch, x: Tensor) -> None:
        executor, workspace, vectors = self._executor, batch.workspace, self._vectors
        normed = self._branch.read_input(batch, x)
        qkv = executor.linear_concat(batch, self._input_tables, normed, workspace.qkv)
        if bias := vectors.get("qkv_bias"):
            self._ops.add_bias(qkv.slice_columns(0, bias.layout.vector_length), bias)
        executor.device.submit()
        y = workspace.mixer_output.slice_columns(0, self._output_size)
        self._mix_tokens(batch, workspace.qkv.slice_columns(0, self._input_size), y)
        y = executor.linear(batch, self._output_table, y, workspace.result, vectors.get("out_bias"))
        self._branch.add_output(batch, x, y)

    def _linear(self, batch: Batch, role: TableRole, x: Tensor, y: Tensor) -> Tensor:
        return self._executor.linear(batch, self._executor.get_table(role, self._layer), x, y)

    def _get_scratch(self, batch: Batch) -> dict[str, Tensor]:
        return batch.workspace.scratch[self._spec_index]

    def _norm_heads(self, name: str, x: Tensor, epsilon: float = 0.0) -> None:
        if weight := self._vectors.get(name):
            self._ops.norm(x, weight, epsilon or self._executor.model.norm.epsilon, False, x)
