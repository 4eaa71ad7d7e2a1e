"""The planner's view of a store."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from flashstream.architecture import Architecture
from flashstream.architecture.serialization import deserialize_architecture
from flashstream.planning.expert_skipping import ExpertContributions
from flashstream.planning.miss_rates import MeasuredMissRate
from flashstream.planning.neuron_selection import PredictorSpec
from flashstream.planning.statistics import NeuronStatistics
from flashstream.store import manifest
from flashstream.store.layouts import Table
from flashstream.store.manifest import DRAFT, PREDICTORS, WEIGHTS, StorePart, TableEntry
from flashstream.store.roles import TableKey, TableRole
from flashstream.store.shard import Shard

CalibrationLevel = dict[str, Any]  # each layer's threshold index ("rungs"), and the measured KL
AUDITED_NEURONS = 64  # estimate a token's prediction error to within about 9%


def _make_gate_table(ffn: Table, neuron_count: int) -> Table:
    """Describe an in-memory copy of the gate rows of the first `neuron_count` ReLU neurons."""
    rows = replace(ffn.gate, vector_count=neuron_count, vectors_per_chunk=neuron_count, offset=0)
    return Table(TableKey(TableRole.FFN_GATE, ffn.layer), {"rows": rows})


@dataclass(frozen=True)
class StoredModel:
    """If `parts` is only an outline, it describes a store that has not been written yet."""

    root: Path
    parts: Mapping[str, StorePart]
    usage_counts: np.ndarray | None = None  # of each expert in earlier runs, layer by layer
    measured_miss_rate: MeasuredMissRate | None = None  # of the last run that streamed experts
    uses_mtp: bool = False  # otherwise the multi-token prediction layer is ignored
    saves_usage: bool = True  # whether a run updates the usage counts in the cache directory
    mirror_directories: tuple[Path, ...] = ()  # on other drives, for copies of streamed tables

    @classmethod
    def open(cls, root: Path) -> "StoredModel":
        return cls(root, manifest.read_manifest(root))

    @property
    def weights(self) -> StorePart:
        return self.parts[WEIGHTS]

    @cached_property
    def _stored_architecture(self) -> Architecture:
        return deserialize_architecture(self.weights.info["model"])

    @cached_property
    def architecture(self) -> Architecture:
        stored = self._stored_architecture
        return stored if self.uses_mtp else replace(stored, mtp_layer=None)

    @property
    def has_mtp(self) -> bool:
        return bool(self._stored_architecture.mtp_layer)

    @cached_property
    def draft_architecture(self) -> Architecture | None:
        part = self.parts.get(DRAFT)
        return deserialize_architecture(part.info["model"]) if part else None

    @property
    def predictors(self) -> StorePart | None:
        """The calibration, unless it was made for other weights."""
        part = self.parts.get(PREDICTORS)
        return part if part and part.info["weights"] == self.weights.content_hash else None

    @cached_property
    def entries(self) -> dict[TableKey, TableEntry]:
        """The tables of the weights, the calibration and the draft model."""
        parts = filter(None, (self.weights, self.predictors))
        entries = [entry for part in parts for entry in part.entries.values()]
        for entry in self.parts[DRAFT].entries.values() if DRAFT in self.parts else ():
            table = replace(entry.table, key=entry.table.key._replace(draft=True))
            entries.append(replace(entry, table=table))
        return {entry.table.key: entry for entry in entries}

    def get_tables(self, *roles: TableRole) -> list[Table]:
        """Return the target model's tables by layer, and within a layer in the order of `roles`."""
        keys = [key for key in self.entries if key.role in roles and not key.draft]
        keys = [key for key in keys if (key.layer or 0) < len(self.architecture.all_layers)]
        keys.sort(key=lambda k: (k.layer is not None, k.layer, roles.index(k.role), k.segment))
        return [self.entries[key].table for key in keys]

    @property
    def draft_tables(self) -> list[Table]:
        return [entry.table for key, entry in self.entries.items() if key.draft]

    @cached_property
    def ffn_tables(self) -> dict[int, Table]:
        """The FFN table of each dense layer."""
        keys = {layer: TableKey(TableRole.FFN, layer) for layer in self.architecture.dense_ffns}
        return {layer: self.entries[key].table for layer, key in keys.items()}

    def open_shard(self, role: TableRole, layer: int | None = None) -> Shard:
        return Shard(self.root, self.entries[TableKey(role, layer)])

    @property
    def predicts_neurons(self) -> bool:
        """Whether it has neuron predictors. A mixture of experts is calibrated only for routing."""
        return bool(self.predictors) and not self.architecture.routed_ffns

    def find_calibration_level(self, max_kl: float) -> CalibrationLevel | None:
        """Return the sparsest level whose KL is within `max_kl` on every kind of text."""
        levels = self.predictors.info["levels"] if self.predictors and max_kl else []
        return next((level for level in levels[::-1] if level["kl_bound"] <= max_kl), None)

    def read_statistics(self, layer: int) -> NeuronStatistics:
        return NeuronStatistics.read(self.open_shard(TableRole.STATISTICS, layer))

    def get_predictor(
        self, layer: int, statistics: NeuronStatistics, threshold_index: int | None
    ) -> PredictorSpec:
        """Return the fitted predictor at `threshold_index`, or for None the exact gate."""
        if threshold_index is None:
            ffn = self.ffn_tables[layer]
            return PredictorSpec([_make_gate_table(ffn, ffn.chunk_count)], statistics, None)
        keys = (TableKey(role, layer) for role in (TableRole.PREDICTOR_IN, TableRole.PREDICTOR_OUT))
        stages = [self.entries[key].table for key in keys if key in self.entries]
        return PredictorSpec(stages, statistics, threshold_index, self.get_audit_table(layer))

    def get_audit_table(self, layer: int) -> Table | None:
        """Return the gate rows that audit the predictor of `layer`, or None unless it uses ReLU."""
        if not self.architecture.dense_ffns[layer].has_exact_zeros:
            return None
        ffn = self.ffn_tables[layer]
        return _make_gate_table(ffn, min(AUDITED_NEURONS, ffn.chunk_count))

    def read_contributions(self) -> ExpertContributions:
        shard = self.open_shard(TableRole.CONTRIBUTIONS)
        return ExpertContributions.read(shard, len(self.architecture.routed_ffns))
