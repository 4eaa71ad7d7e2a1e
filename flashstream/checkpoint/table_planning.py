"""Choose a model's tables, and the encoding and layout of each matrix in them."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from flashstream.architecture import Architecture, Attention, DenseFfn, RoutedFfn
from flashstream.checkpoint import magnitudes
from flashstream.checkpoint.families import Family, base
from flashstream.checkpoint.formats.tensor_index import TensorIndex
from flashstream.checkpoint.formats.tensors import TensorView
from flashstream.checkpoint.table_specs import ConcatenatedInput, MatrixInput, Stacks, TableSpec
from flashstream.store.encodings import ENCODINGS
from flashstream.store.layouts import GATE, GROUP, BlockOrder, Matrix, Table
from flashstream.store.roles import TableKey, TableRole

SHORT_ROW_WEIGHTS, SHORT_ROWS_PER_CHUNK = 512, 64  # the second, in a lookup table
AS_STORED = "as stored"  # the quant of a file in which each tensor's type was chosen

type _Plan = tuple[Matrix, MatrixInput]  # a matrix, and the data to encode into it
type _Views = Sequence[TensorView]


def _get_copyable_encoding(view: TensorView, quant: str, by_columns: bool = False) -> str | None:
    """Return the encoding of `view` if its blocks can be copied, and `quant` has no fewer bits."""
    encoding = view.get_copyable_encoding(by_columns)
    max_bits = ENCODINGS[quant if quant in ENCODINGS else "f32"].bits
    return encoding if encoding and ENCODINGS[encoding].bits <= max_bits else None


def _upgrade_quant(quant: str) -> str:
    """Return the quant for matrices that are small, and lose the most accuracy at 4 bits."""
    return "q6" if quant == "q4" else quant


def _plan_matrix(stacks: Stacks, quant: str, per_chunk: int, by_columns: bool = False) -> _Plan:
    views = (data := MatrixInput(stacks)).views
    lossless = {view.tensor.lossless_encoding for view in views}
    encoding = quant if quant in ENCODINGS else lossless.pop() if len(lossless) == 1 else "f32"
    if quant == AS_STORED and any(view.tensor.is_quantized for view in views):
        encoding = "q8"  # unless the blocks can be copied; floats would be many times as large
    levels = ENCODINGS[encoding].levels
    copyable = {_get_copyable_encoding(view, quant, by_columns) for view in views}
    if len(copyable) == 1 and (source_encoding := copyable.pop()):
        encoding, levels, data = source_encoding, (), replace(data, is_copied=True)
    shape = sum(view.row_count for view in views), views[0].column_count
    order = BlockOrder.PLAIN if by_columns else BlockOrder.select(encoding, per_chunk)
    return Matrix(encoding, *shape, per_chunk, by_columns, 0, levels, order), data


def _plan_gate_up(name: str, stacks: Stacks, quant: str, per_chunk: int) -> dict[str, _Plan]:
    """Interleave gate and up rows in one matrix, unless they are copied in different encodings."""
    projections = list(zip(*stacks, strict=True))
    encodings = [{_get_copyable_encoding(view, quant) for view in views} for views in projections]
    can_separate = all(
        len(candidates) == 1 and encoding and ENCODINGS[encoding].has_integer_levels
        for candidates in encodings
        for encoding in candidates
    )
    if encodings[0] == encodings[-1] or not can_separate:
        return {name: _plan_matrix(stacks, quant, per_chunk)}
    gate, up = (_plan_matrix([[v] for v in views], quant, per_chunk // 2) for views in projections)
    return {GATE: gate, name: up}


def _plan_vectors(vectors: base.Vectors, per_chunk: int = 0) -> dict[str, _Plan]:
    """Store `vectors` as float32. A gated FFN's two biases are interleaved, as its rows are."""
    plans: dict[str, _Plan] = {}
    for name, views in vectors.items():
        data = ConcatenatedInput([views] if name == "up_bias" else [[view] for view in views])
        count, length = views[0].row_count, sum(view.column_count for view in views)
        plans[name] = Matrix("f32", count, length, per_chunk or count), data
    return plans


class _SpecBuilder:
    """Collects the specs of one layer, or of tables outside the layers, at one quant."""

    def __init__(self, quant: str, layer: int | None = None) -> None:
        self._quant, self._layer, self.specs = quant, layer, list[TableSpec]()

    def add_table(self, role: TableRole, plans: dict[str, _Plan], segment: int = 1) -> None:
        matrices = {name: matrix for name, (matrix, _) in plans.items()}
        table = Table.from_matrices(TableKey(role, self._layer, segment), matrices)
        self.specs.append(TableSpec(table, {name: data for name, (_, data) in plans.items()}))

    def _add_rows(
        self, role: TableRole, views: _Views, quant: str, per_chunk: int = GROUP, **fields: Any
    ) -> None:
        matrix, data = _plan_matrix([[view] for view in views], quant, per_chunk)
        self.add_table(role, {"rows": (replace(matrix, **fields), data)})

    def _add_segments(self, role: TableRole, views: _Views, quant: str, per_chunk: int) -> None:
        """Add a table for each run of `views` that have the same copyable encoding."""
        runs = groupby(views, lambda view: _get_copyable_encoding(view, quant))
        for segment, (_, run) in enumerate(runs, 1):
            plan = _plan_matrix([[view] for view in run], quant, per_chunk)
            self.add_table(role, {"rows": plan}, segment)

    def add_matrices(self, matrices: base.Matrices) -> None:
        """Add matrices other than an FFN's, and a mixer's input and output projections."""
        for role, matrix in matrices.items():
            views, upgraded = matrix.rows, _upgrade_quant(self._quant)
            is_short = views[0].column_count <= SHORT_ROW_WEIGHTS
            if role in (TableRole.POSITIONS, TableRole.ROUTES):
                self._add_rows(role, views, "none")
            elif role in (TableRole.LAYER_EMBEDDINGS, TableRole.NGRAMS):  # huge, and read by row
                self._add_rows(role, views, self._quant, SHORT_ROWS_PER_CHUNK if is_short else 1)
            elif matrix.block_rows:
                per_chunk = math.gcd(matrix.block_rows, 8 * GROUP) if is_short else GROUP
                self._add_rows(role, views, upgraded, per_chunk, block_rows=matrix.block_rows)
            else:
                self._add_segments(role, views, upgraded, GROUP)

    def _add_experts(self, sources: base.ExpertSources, ffn: RoutedFfn) -> None:
        quant, upgraded, experts = self._quant, _upgrade_quant(self._quant), sources.routed
        if shared := sources.shared:
            self.add_table(TableRole.SHARED_UP, _plan_gate_up("rows", [shared.up], upgraded, GROUP))
            self._add_rows(TableRole.SHARED_DOWN, [shared.down], upgraded)
        plans = _plan_gate_up("up", [e.up for e in experts], quant, ffn.expert.up_row_count)
        plans["down"] = _plan_matrix([[e.down] for e in experts], quant, experts[0].down.row_count)
        self.add_table(TableRole.EXPERTS, plans | _plan_vectors(sources.biases, 1))

    def add_layer(self, model: Architecture, index: int, sources: base.LayerSources) -> None:
        layer, quant = model.all_layers[index], self._quant
        self.add_table(TableRole.VECTORS, _plan_vectors(sources.vectors))
        self.add_matrices(sources.matrices)
        if mixer := sources.mixer:
            out_quant = _upgrade_quant(quant) if model.routed_ffns else quant
            qkv_quant = _upgrade_quant(quant) if index < len(model.layers) // 8 else out_quant
            per_chunk = layer.mixer.head_dim if isinstance(layer.mixer, Attention) else GROUP
            self._add_segments(TableRole.QKV, mixer.qkv, qkv_quant, per_chunk)
            self.add_matrices(mixer.matrices)
            self._add_rows(TableRole.OUT, [mixer.out], out_quant)
        match sources.ffn, layer.ffn:
            case base.ExpertSources() as experts, RoutedFfn() as routed:
                self._add_experts(experts, routed)
            case base.FfnSources() as ffn, DenseFfn() as dense:
                plans = _plan_gate_up("up", [ffn.up], quant, dense.rows_per_neuron)
                plans["down"] = _plan_matrix([[ffn.down.transpose()]], quant, 1, by_columns=True)
                self.add_table(TableRole.FFN, plans)


def _make_group(
    build: Callable[[_SpecBuilder], None], layer: int | None, quant: str, is_adjusted: bool
) -> list[TableSpec]:
    """Return the specs that `build` adds at `quant`, which fall back to floats together."""
    build(builder := _SpecBuilder(quant, layer))
    fallback = None if quant == "none" else partial(_make_group, build, layer, "none", True)
    return [TableSpec(spec.table, spec.inputs, is_adjusted, fallback) for spec in builder.specs]


def make_table_specs(
    family: Family,
    tensors: TensorIndex,
    quant: str,
    sampling: Callable[[], AbstractContextManager[object]] | None,
) -> list[TableSpec]:
    """Return a spec for every table of the model, checking the names and shapes of `tensors`.

    A sample of the weights is read inside the context `sampling`, unless that is None.
    """
    model, outer, specs = family.architecture, family.get_outer_sources(tensors), []
    if quant == "q8" and tensors.has_per_tensor_types:
        quant = AS_STORED

    def select_quant(matrices: Iterable[_Views]) -> str:
        if not sampling or quant == "none":
            return quant
        to_quantize = (views for views in matrices if not all(v.tensor.encoding for v in views))
        with sampling():
            return quant if all(map(magnitudes.can_quantize, to_quantize)) else "none"

    for role, matrix in outer.matrices.items():
        selected = quant if role is TableRole.ROUTES else select_quant([matrix.rows])
        build = partial(_SpecBuilder.add_matrices, matrices={role: matrix})
        specs += _make_group(build, None, selected, selected != quant)
    if outer.vectors:
        (builder := _SpecBuilder(quant)).add_table(TableRole.VECTORS, _plan_vectors(outer.vectors))
        specs += builder.specs
    for index, layer in enumerate(model.all_layers):
        sources = unscaled = family.get_layer_sources(tensors, index)
        if sampling and isinstance(layer.mixer, Attention) and not model.streams:
            with sampling():
                sources = magnitudes.rescale_kv(sources, layer.mixer, model.hidden_size)
        selected = select_quant(magnitudes.iter_matrices(sources))
        build = partial(_SpecBuilder.add_layer, model=model, index=index, sources=sources)
        specs += _make_group(build, index, selected, sources is not unscaled or selected != quant)
    return specs
