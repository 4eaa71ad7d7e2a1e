"""The drives of a `ReadQueue`: the store's, and then those of its mirrors."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from flashstream.kernels.drive import MAX_REQUESTS, READ_REQUEST, Drive
from flashstream.kernels.expert_reads import DRIVE_RECORD, REQUEST_RECORD
from flashstream.kernels.records import set_fields
from flashstream.streaming.reader import TableReader, TableSource


class DriveSet:
    def __init__(
        self,
        queue_state: np.void,
        reader: TableReader,
        sources: Sequence[TableSource],
        kernels: Mapping[str, int],
    ) -> None:
        self._reader, self._store_paths = reader, [source.shard.path for source in sources]
        self.drives: list[Drive] = []
        self._paths: list[dict[Path, Path]] = []  # each drive's copies, until it fails
        if sources:
            self.drives.append(reader.open_drive(kernels, self._store_paths))
            self._paths.append(dict(zip(self._store_paths, self._store_paths, strict=True)))
        for mirror in reader.mirrors:
            if copies := {path: mirror[path] for path in self._store_paths if path in mirror}:
                self.drives.append(reader.open_drive(kernels, [*copies.values()]))
                self._paths.append(copies)
        for source in sources:
            if any(source.shard.path in paths for paths in self._paths[1:]):
                source.guard.load_checksums()

        count = len(self.drives)
        self.records = np.zeros(count, DRIVE_RECORD)
        self._file_indices = np.zeros((count, len(sources)), np.int64)
        self._requests = np.zeros((count, MAX_REQUESTS), REQUEST_RECORD)
        self._batches = np.zeros((count, MAX_REQUESTS), READ_REQUEST)
        self._free_tags = np.tile(np.arange(MAX_REQUESTS, dtype=np.int64), (count, 1))
        for index, (drive, paths) in enumerate(zip(self.drives, self._paths, strict=True)):
            file_indices = {path: file_index for file_index, path in enumerate(paths)}
            self._file_indices[index] = [file_indices.get(path, -1) for path in self._store_paths]
            set_fields(
                self.records[index],
                **drive.functions._asdict(),
                file_indices=self._file_indices[index],
                requests=self._requests[index],
                free_tags=self._free_tags[index],
                batch=self._batches[index],
                failed_layer=-1,
            )
        set_fields(queue_state, drives=self.records, drive_count=count)

    def replace_drive(self, index: int, drive: Drive) -> None:
        """Put `drive`, which has the same files, at `index`. No request may be in flight."""
        self.drives[index] = drive
        set_fields(self.records[index], **drive.functions._asdict())

    def describe_result(self, result: int) -> str:
        """Return why a request to the store's drive ended with `result`."""
        return self.drives[0].describe_error(-result) if result < 0 else "unexpected end of file"

    def report_failures(self) -> None:
        for index in range(1, len(self.drives)):
            if (layer := self.records[index]["failed_layer"]) >= 0 and self._paths[index]:
                copies, self._paths[index] = self._paths[index], {}
                self._reader.on_mirror_failure(copies[self._store_paths[layer]])

    def cancel(self) -> None:
        """Abandon every request. The queue must be stopped."""
        for drive, record in zip(self.drives, self.records, strict=True):
            if record["in_flight_count"]:
                drive.cancel()
        for name in ("batch_count", "in_flight_count", "in_flight_bytes"):
            self.records[name] = 0
        self._free_tags[:] = np.arange(MAX_REQUESTS)

    def close(self) -> None:
        while self.drives:
            self.drives.pop().close()
