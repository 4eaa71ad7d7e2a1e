"""Sequential assignment of offsets, for the layouts of the arenas and of a workspace."""

from flashstream.store.layouts import round_up


class BumpAllocator:
    """Resetting `offset` makes later allocations overlap earlier ones. `peak` is its maximum."""

    def __init__(self, offset: int = 0, alignment: int = 1) -> None:
        self.offset, self.peak, self._alignment = offset, offset, alignment

    def allocate(self, nbytes: int) -> int:
        start, self.offset = self.offset, self.offset + round_up(nbytes, self._alignment)
        self.peak = max(self.peak, self.offset)
        return start
