import os
from pathlib import Path

from flashstream.store.layouts import SECTOR


class UncachedFile:
    """An open file, and the constraints on its reads. A drive reads it."""

    path: Path
    descriptor: int
    alignment: int  # required of every offset, address and length
    can_scatter: bool  # whether one request can fill several iovecs
    is_direct = True  # if False, pages are cached, and dropped after each read
    may_cache = False  # whether a read can leave pages in the cache

    @property
    def supports_sector_reads(self) -> bool:
        """Whether every sector-aligned request can go directly to the disk."""
        return self.is_direct and self.can_scatter and self.alignment <= SECTOR

    def close(self) -> None:
        os.close(self.descriptor)
