"""Find the kernels that a plan launches, and compile them before the model takes its budget.

A dry run of each kind of pass finds them, and its result is cached. A kernel that it misses is
compiled at its first launch.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import product

import psutil

from flashstream.assembly import assemble_decoder, load_kernels
from flashstream.decoder.decoder import ALL_OUTPUTS, Decoder
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span
from flashstream.kernels.cuda.runtime.driver import DeviceProperties
from flashstream.kernels.cuda.runtime.kernel import Kernel
from flashstream.kernels.cuda.runtime.library import CubinLibrary
from flashstream.kernels.cuda.runtime.recording_driver import RecordingDriver
from flashstream.planning.plan import Plan
from flashstream.planning.stored_model import StoredModel
from flashstream.planning.workspace import MAX_GRAPH_TOKENS
from flashstream.store.manifest import compute_digest
from flashstream.systems import machine
from flashstream.utils.sizes import MIB

COMPILER_PROCESS_BYTES = 400 * MIB
MIN_KERNELS_PER_PROCESS = 2  # as starting one takes as long as compiling a kernel


@contextmanager
def open_dry_run(
    stored: StoredModel, plan: Plan, properties: DeviceProperties
) -> Iterator[tuple[Decoder, RecordingDriver]]:
    library, driver = load_kernels(stored, plan.options.kv_bits), RecordingDriver(properties)
    stored = replace(stored, saves_usage=False)
    with ExitStack() as cleanup:
        decoder = assemble_decoder(stored, plan, library, cleanup, dry_run_driver=driver)
        for selector in decoder.weights.neurons.values():
            selector.selects_all = True
        yield decoder, driver


def _run_pass(decoder: Decoder, token_count: int, output_count: int) -> None:
    kv, tokens = KvCache(decoder.pools), [0] * token_count
    kv.allocate_pages(token_count)
    spans = [Span(kv.draft if decoder.executor.is_draft else kv, 0, tokens)]
    if decoder.architecture.mtp_layer and token_count <= MAX_GRAPH_TOKENS:
        decoder.forward_mtp(spans, [None] * token_count, output_count)
    decoder.forward(spans, output_count)
    kv.trim(0)


def _run_each_kind_of_pass(decoder: Decoder) -> None:
    """A kernel's tile depends on the range of the token count, whose bounds are powers of two."""
    max_count = min(decoder.get_max_pass_tokens(), decoder.plan.context)
    counts = sorted({min(1 << power, max_count) for power in range(max_count.bit_length() + 1)})
    max_output_count = decoder.get_max_pass_tokens(ALL_OUTPUTS)
    for is_repeatable, count in product((False, True), counts):
        decoder.device.set_repeatable(is_repeatable)
        for output_count in {1, min(count, max_output_count)}:
            _run_pass(decoder, count if output_count == 1 else output_count, output_count)


def find_kernels(stored: StoredModel, plan: Plan, properties: DeviceProperties) -> list[Kernel]:
    with open_dry_run(stored, plan, properties) as (decoder, driver):
        _run_each_kind_of_pass(decoder)
        if plan.draft:
            _run_each_kind_of_pass(Decoder(plan.draft, decoder.resources, is_draft=True))
        return [*driver.kernels]


def _compute_plan_key(stored: StoredModel, plan: Plan, properties: DeviceProperties) -> str:
    """Hash what decides the kernels. Sizes are rounded, as default budgets vary between runs."""
    assert plan.vram
    sizes = [size.bit_length() for size in (plan.context, *plan.vram.buffers)]
    tiers = [bool(plan.ram.blocks), bool(plan.ram.slot_offsets), plan.cached_expert_fraction < 1]
    options = [plan.options.kv_bits, plan.drafting, plan.skipping.description]
    parts = sorted(part.content_hash for part in stored.parts.values())
    return compute_digest([parts, sizes, tiers, options, properties])


def precompile_kernels(stored: StoredModel, plan: Plan, notify: Callable[[str], None]) -> list[str]:
    """Return the names of the plan's cubins, after compiling any that are not cached."""
    from flashstream.kernels.cuda.runtime.cuda_driver import query_properties

    properties = query_properties()
    library = CubinLibrary(machine.get_kernel_directory(), properties.capability)
    key = _compute_plan_key(stored, plan, properties)
    if names := library.read_name_list(key):
        return names
    kernels = find_kernels(stored, plan, properties)
    if missing := library.find_missing(kernels):
        notify(f"Compiling {len(missing)} kernels for this GPU; later runs reuse them.")
        machine.release_startup_memory()
        spare_bytes = plan.options.budget - psutil.Process().memory_info().rss
        limits = spare_bytes // COMPILER_PROCESS_BYTES, len(missing) // MIN_KERNELS_PER_PROCESS
        library.compile_missing(missing, max(min(plan.options.threads, *limits), 1))
    return library.write_name_list(key, kernels)
