"""Convert a checkpoint into a store."""

from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from flashstream.architecture.serialization import serialize_architecture
from flashstream.checkpoint.drafts import DraftingModel, check_draft
from flashstream.checkpoint.dry_run import predict_store_part
from flashstream.checkpoint.families import create_family
from flashstream.checkpoint.footprint import fit_thread_count
from flashstream.checkpoint.formats.base import CONVERTER_REVISION, Checkpoint
from flashstream.checkpoint.formats.files import read_json, read_weight_map
from flashstream.checkpoint.lora import merge_adapter
from flashstream.checkpoint.precision import PrecisionAudit
from flashstream.checkpoint.provenance import make_source_fields
from flashstream.checkpoint.resolve import locate_adapter, open_source
from flashstream.checkpoint.reuse import BaseStore, StampRecorder, TableGroup, get_group
from flashstream.checkpoint.source import CheckpointSource
from flashstream.checkpoint.table_specs import TableSpec
from flashstream.checkpoint.tokenizer.text_config import read_text_config
from flashstream.checkpoint.update import PartUpdater
from flashstream.errors import FlashStreamError, StoreError
from flashstream.store import manifest
from flashstream.store.layouts import Table
from flashstream.store.manifest import DRAFT, METADATA, WEIGHTS, StorePart
from flashstream.store.roles import TableKey, TableRole
from flashstream.store.writer import StoreWriter, pad_to_chunks
from flashstream.utils.files import find_existing_ancestor, get_directory_bytes, require_disk_space
from flashstream.utils.hub_names import QUANTS
from flashstream.utils.progress import ProgressCallback, ignore_progress

DRAFT_QUANT = "q8"

type _Writer = StoreWriter | StampRecorder


def _make_quant_label(specs: list[TableSpec], quant: str, checkpoint: Checkpoint) -> str:
    """Return the checkpoint's quantisation scheme and the fraction re-encoded, or `quant`."""
    source_quant, has_types = checkpoint.quant_scheme, checkpoint.tensors.has_per_tensor_types
    copied_count, encoded = 0, Counter[str]()
    for spec in specs:
        for name, matrix in spec.table.matrices.items():
            is_vector = spec.table.role is TableRole.VECTORS or name.endswith("bias")
            if spec.inputs[name].is_copied:
                copied_count += matrix.vector_count * matrix.vector_length
            elif not is_vector and (matrix.is_quantized or not has_types):
                encoded[matrix.encoding] += matrix.vector_count * matrix.vector_length
    if quant == "q4" or not copied_count or not source_quant:
        return quant
    if not encoded:
        return source_quant
    percent = min(max(round(100 * encoded.total() / (copied_count + encoded.total())), 1), 99)
    return f"{source_quant} with {percent}% as {' or '.join(sorted(encoded))}"


def make_source_record(source: CheckpointSource, quant: str) -> dict[str, Any] | None:
    """Return the Hub provenance that a store records, or None for a local `source`."""
    return source.hub_record and {**source.hub_record, "quant": quant}


def _list_tables(specs: Iterable[TableSpec]) -> list[Table]:
    return [table for spec in specs for table in spec.tables]


def _join_stamps(writer: _Writer, spec: TableSpec) -> str:
    return " ".join(writer.part.entries[table.name].stamp for table in spec.tables)


def _make_verification(source: CheckpointSource, options: Any) -> dict[str, Any] | None:
    """Return what a store records once its weight files have matched the Hub's hashes."""
    if not source.file_hashes:
        return None
    tensor_files = read_weight_map(source.path) if source.path.is_dir() else {}
    inputs = [options, tensor_files, sorted(source.file_hashes)]
    return {"files": source.file_hashes, "options": manifest.compute_digest(inputs)}


class Conversion:
    """A validated checkpoint, with the table specs and metadata to write for it."""

    def __init__(self, source: CheckpointSource, quant: str, lora: str | None = None) -> None:
        if quant not in QUANTS:
            raise FlashStreamError(f"quant must be one of {', '.join(QUANTS)}, not {quant!r}")
        adapter = locate_adapter(lora) if lora else None
        self._source, self._quant = source, quant
        self._checkpoint = checkpoint = source.open()
        options = [quant, merge_adapter(checkpoint, adapter)] if adapter else quant
        self.architecture = checkpoint.family.architecture
        self.specs = source.make_specs(checkpoint, quant)
        checkpoint.check_unused_tensors()
        self.tokenizer, text = checkpoint.read_text_setup()
        self.keys = source.compute_keys(options)
        self.info: dict[str, Any] = {
            "name": source.name,
            "source": make_source_record(source, quant),
            "quant": _make_quant_label(self.specs, quant, checkpoint),
            "source_quant": checkpoint.quant_scheme,
            "revision": CONVERTER_REVISION,
            "model": serialize_architecture(self.architecture),
            "text": text,
            "source_config": checkpoint.config,
            "skipped": checkpoint.skipped,
            "verification": _make_verification(source, options),
        }

    def _write_tables(
        self,
        writer: _Writer,
        audit: PrecisionAudit,
        specs: list[TableSpec],
        remaining: list[TableSpec],
        thread_count: int,
        progress: ProgressCallback,
    ) -> None:
        """Write the specs in `remaining`, and wait until the files of all `specs` are verified."""
        nbytes = sum(table.nbytes for table in _list_tables(remaining))
        writer.require_space(nbytes - self._source.get_spooled_bytes())
        tracker = self._source.start_writing(specs, remaining, progress)

        def write_table(spec: TableSpec) -> None:
            scales: list[np.ndarray] = []
            with tracker.track_table(spec, spec.iter_batches(scales)) as batches:
                writer.write_table(spec.table, audit.audit_batches(spec, spec.table, batches))
                if side := spec.table.side_scales:
                    batches = (pad_to_chunks(side, rows) for rows in scales)
                    writer.write_table(side, audit.audit_batches(spec, side, batches))
                self._source.record_table(spec, _join_stamps(writer, spec))

        pool = ThreadPoolExecutor(thread_count)
        try:
            list(pool.map(write_table, tracker.specs))
            tracker.wait_until_verified()
        except BaseException:
            tracker.stop()
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def write_weights(
        self, writer: _Writer, specs: list[TableSpec], threads: int, progress: ProgressCallback
    ) -> None:
        """Write the tables of `specs`, which must form complete groups, from verified files."""

        def resume_spec(spec: TableSpec) -> bool:
            is_written = all(map(writer.resume_table, spec.tables))
            return is_written and self._source.can_resume_table(_join_stamps(writer, spec))

        def rewrite_adjusted(revised: list[TableSpec]) -> None:
            adjusted = [spec for spec in revised if spec.is_adjusted]
            self._write_tables(writer, audit, revised, adjusted, threads, progress)
            writer.retain_tables({table.name for table in _list_tables(revised)})

        audit = PrecisionAudit(writer.read_batches)
        remaining = [spec for spec in specs if not resume_spec(spec)]
        self._write_tables(writer, audit, specs, remaining, threads, progress)
        if revised := self._source.revise_specs(self._checkpoint, self._quant):
            self.info["quant"] = _make_quant_label(revised, self._quant, self._checkpoint)
            groups = {get_group(spec.table) for spec in specs}
            specs = [spec for spec in revised if get_group(spec.table) in groups]
            rewrite_adjusted(specs)
        if revised := audit.revise_specs(specs):
            rewrite_adjusted(revised)

    def make_tokenizer_tables(self) -> list[tuple[Table, list[np.ndarray]]]:
        if not self.tokenizer:
            return []
        table = Table.for_bytes(TableKey(TableRole.TOKENIZER), "json", len(self.tokenizer))
        return [(table, [pad_to_chunks(table, np.frombuffer(self.tokenizer, np.uint8)[None])])]

    def find_reusable_groups(self, base: BaseStore, progress: ProgressCallback) -> set[TableGroup]:
        """Return the intact groups of `base` whose files are unchanged, and so are not fetched."""
        source = self._source
        unchanged = base.find_unchanged_files(self.info["verification"], self.info["source_config"])
        has_new_weights = unchanged != set(source.file_hashes or ())
        if not unchanged or (has_new_weights and base.architecture != self.architecture):
            return set()
        source.unchanged_files = unchanged
        groups = {get_group(spec.table) for spec in self.specs}
        changed = (r.table for r in self.specs if not source.get_file_names(r) <= unchanged)
        return base.select_intact(groups.difference(map(get_group, changed)), progress)


class _TextConversion(Conversion):
    """A revision with the weights of `base`, which are copied without opening any weight file."""

    def __init__(self, source: CheckpointSource, quant: str, base: BaseStore) -> None:
        config, record = read_json(source.path / "config.json"), make_source_record(source, quant)
        self.architecture, self.specs = base.architecture, []
        self.tokenizer, text = read_text_config(source.path, config)
        self.keys = source.compute_keys(quant)
        self.info = base.part.info | make_source_fields([record] if record else [])
        self.info |= {"name": source.name, "text": text, "source_config": config}

    @staticmethod
    def is_applicable(
        source: CheckpointSource, quant: str, base: BaseStore, progress: ProgressCallback
    ) -> bool:
        """Return whether only the tokenizer, templates or generation config differ from `base`."""
        if not (source.file_hashes and source.path.is_dir()):
            return False
        config = read_json(source.path / "config.json")
        unchanged = base.find_unchanged_files(_make_verification(source, quant), config)
        if unchanged != source.file_hashes.keys():
            return False
        old_family = create_family(base.part.info["source_config"])
        is_same_model = create_family(config).architecture == old_family.architecture
        return is_same_model and base.select_intact(base.groups, progress) == base.groups

    def find_reusable_groups(self, base: BaseStore, progress: ProgressCallback) -> set[TableGroup]:
        return base.groups

    def write_weights(
        self, writer: _Writer, specs: list[TableSpec], threads: int, progress: ProgressCallback
    ) -> None:
        """Do nothing, since all weights are copied."""


def make_draft_conversion(source: CheckpointSource, target: DraftingModel) -> Conversion:
    draft = Conversion(source, DRAFT_QUANT)
    check_draft(source.name, DraftingModel(draft.architecture, draft.tokenizer), target)
    draft.tokenizer = None
    return draft


def require_space_for_store(source: CheckpointSource, quant: str, store: Path) -> None:
    """Check disk space before any download, unless `store` exists and may be up to date."""
    if not source.download_bytes or (store / METADATA).exists():
        return
    nbytes, working_bytes = predict_store_part(source, quant).nbytes, source.working_bytes
    nbytes -= get_directory_bytes(store) if store.is_dir() else 0
    working_bytes -= source.get_spooled_bytes()
    require_disk_space(source.path.parent, working_bytes)
    devices = {find_existing_ancestor(path).stat().st_dev for path in (store, source.path)}
    require_disk_space(store, int(nbytes * 1.01) + (working_bytes if len(devices) == 1 else 0))


@contextmanager
def lock_store(writer: StoreWriter) -> Iterator[None]:
    try:
        with writer:
            yield
    except OSError as error:
        message = f"cannot write {writer.root}: {error}. Run the same command again to resume."
        raise StoreError(message) from error


def convert(
    model: str | CheckpointSource,
    store: Path,
    quant: str = "q8",
    force: bool = False,
    threads: int = 2,
    progress: ProgressCallback = ignore_progress,
    draft: str | None = None,
    lora: str | None = None,
    memory: int | None = None,
    base_store: Path | None = None,
    verify: bool = True,
) -> StorePart:
    """Create, resume, repair or update `store`, or do nothing if it is up to date.

    A new store copies from `base_store` the layers whose files on the Hub are unchanged.
    """
    writer = StoreWriter(store)
    base_root = store if writer.parts else base_store
    base_part = base_root and manifest.read_manifest(base_root).get(WEIGHTS)
    base = BaseStore(base_root, base_part) if base_root and base_part else None
    with ExitStack() as cleanup:
        sources = [cleanup.enter_context(open_source(model, progress))]
        if draft:
            sources.append(cleanup.enter_context(open_source(draft, progress, DRAFT)))
        if memory is not None:
            threads = fit_thread_count(memory, threads, [source.path for source in sources])
        require_space_for_store(sources[0], quant, store)
        may_copy = not lora and (force or not writer.parts)
        if base and may_copy and _TextConversion.is_applicable(sources[0], quant, base, progress):
            weights: Conversion = _TextConversion(sources[0], quant, base)
        else:
            weights = Conversion(sources[0], quant, lora)
        conversions = {WEIGHTS: weights}
        if draft:
            target = DraftingModel(weights.architecture, weights.tokenizer)
            conversions[DRAFT] = make_draft_conversion(sources[1], target)
        with lock_store(writer):
            current = writer.parts.get(WEIGHTS)
            stored_key = current.key if current else writer.read_pending().get("key")
            if stored_key not in (None, *weights.keys) and not force:
                raise StoreError(
                    f"{store} holds a store made from other files or options; "
                    "pass --force to replace it"
                )
            for name, conversion in conversions.items():
                updater = PartUpdater(conversion, writer, name, threads, progress)
                updater.update_part(base if name == WEIGHTS else None, force, verify)
            return writer.parts[WEIGHTS]
