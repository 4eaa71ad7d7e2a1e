"""Reservations take memory from the weight cache only while they exist."""

import psutil
import pytest
import tiny
from generation_helpers import generate

from flashstream.assembly import CPU_ONLY
from flashstream.planning.options import CallerOverhead, PlanOptions
from flashstream.planning.planner import make_plan
from flashstream.planning.stored_model import StoredModel
from flashstream.server.footprint import get_server_overhead
from flashstream.store.arena import Arena
from flashstream.utils.sizes import MIB

PROMPT = tiny.make_tokens(20)


@pytest.fixture
def model(store):
    wide_store = store("llama", hidden_size=384, intermediate_size=6144)
    with tiny.load_streamed(wide_store, 1.0, draft=False) as model:
        yield model


def test_reservation_evicts_weights_and_changes_no_token(model):
    reservations, expected = model.engine.reservations, generate(model, PROMPT, 4).token_ids
    assert not reservations.reserve("test", 1 << 30)
    assert reservations.reserve("test", 18 * MIB)
    during = generate(model, PROMPT, 4)
    reservations.release("test")
    generate(model, PROMPT, 4)  # refills the cache
    after = generate(model, PROMPT, 4)
    assert during.token_ids == after.token_ids == expected
    assert during.stats.decode_read_bytes > after.stats.decode_read_bytes + 3 * 10 * MIB


def test_each_owner_resizes_and_releases_only_its_own_reservation(model):
    reservations, memory = model.engine.reservations, model.decoder.memory
    assert reservations.reserve("first", 4 * MIB) and reservations.reserve("second", 2 * MIB)
    assert reservations.reserve("first", MIB) and not reservations.reserve("second", 1 << 30)
    with pytest.raises(KeyboardInterrupt), reservations.reserve_for_text(100):
        assert memory.reserved_bytes > 3 * MIB
        raise KeyboardInterrupt
    assert memory.reserved_bytes == 3 * MIB
    reservations.release("first")
    reservations.release("first")
    assert memory.reserved_bytes == 2 * MIB
    assert not model.reserve_memory(1 << 30)
    assert (memory.reserved_bytes, model.decoder.pools.context) == (2 * MIB, 96)


def test_discarded_gap_is_returned_to_the_system():
    arena, process = Arena(64 * MIB), psutil.Process()
    arena.view(arena.start, 64 * MIB)[:] = 7
    initial_rss = process.memory_info().rss
    arena.discard(arena.start + 16 * MIB, 32 * MIB)
    assert initial_rss - process.memory_info().rss > 30 * MIB
    assert arena.view(arena.start, 64 * MIB)[[16 * MIB - 1, 48 * MIB]].tolist() == [7, 7]


@pytest.mark.parametrize(
    "overhead", [CallerOverhead(0), get_server_overhead(4)], ids=["chat", "serve"]
)
@pytest.mark.parametrize(("budget", "threads"), [(1024 * MIB, 2), (8192 * MIB, 16)])
def test_unused_context_costs_under_one_percent_of_the_budget(store, overhead, budget, threads):
    model = StoredModel.open(store("llama", max_position_embeddings=262_144))

    def plan_ram(context):
        options = PlanOptions(budget, threads, context, sequences=4, overhead=overhead)
        return make_plan(model, options, CPU_ONLY).ram

    assert plan_ram(None).context == 262_144
    assert plan_ram(128).spare_bytes - plan_ram(None).spare_bytes < budget // 100
