"""Choose snapshots at the positions where an agent's next prompt may diverge from a reply.

A chat template may serialize a tool call differently from the model. Many templates also drop all
reasoning since the user's last message once another user message follows.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from flashstream.decoder.kv_cache import KvCache
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.store.layouts import round_up

_INTERVAL = 4 * PAGE_TOKENS  # between the snapshots of a reply
_CALL_MARGIN = 32  # tokens of a tool call that may precede its detection


def get_next_snapshot_position(length: int) -> int:
    return round_up(length, _INTERVAL)


def _find_last_before(positions: Iterable[int], end: int) -> int:
    """Return the last of `positions` at least `_CALL_MARGIN` before `end`, or else up to `end`."""
    candidates = (position for position in positions if position <= end)
    return max(candidates, key=lambda p: (p <= end - _CALL_MARGIN, p), default=0)


@dataclass
class AgentTurn:
    """One reply in a chat with tools. A run is all the turns that answer one user message."""

    is_first_in_run: bool
    reply_start: int
    call_start: int | None = None  # the position at which a tool call was detected
    call_snapshot_position: int | None = None

    def update_ring_snapshots(self, kv: KvCache) -> None:
        """Add a position before the call. The ring is copied only if the call overwrites it."""
        if self.call_start and self.call_snapshot_position is None:
            steps = range(get_next_snapshot_position(self.reply_start), self.call_start, _INTERVAL)
            self.call_snapshot_position = _find_last_before(steps, self.call_start)
            kv.add_snapshot_position(self.call_snapshot_position)

    def update_state_snapshots(self, kv: KvCache) -> None:
        """Keep two in the reply: the latest, and one before the call, which may start any time."""
        length = len(kv.tokens)
        if length != get_next_snapshot_position(length):
            return
        positions = {position for position in kv.states if self.reply_start <= position < length}
        retained = _find_last_before(positions, self.call_start or length)
        for position in positions - {retained}:
            kv.free_state(position)
        if self.call_start:
            self.call_snapshot_position = retained
        kv.add_snapshot_position(length)

    def get_preferred_states(self, kv: KvCache, is_finished: bool) -> list[int]:
        """Return the addresses of the states that the next prompt is likeliest to resume from."""
        end = len(kv.tokens) if is_finished else 0
        limits = kv.agent_run_start, self.reply_start, self.call_snapshot_position or 0, end
        positions = (max((p for p in kv.states if p <= limit), default=0) for limit in limits)
        return [kv.states[position] for position in positions if position]
