"""Assembling a decoder from a store, a plan and a backend. No other module chooses the backend."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from flashstream.decoder.decoder import Decoder, Resources
from flashstream.decoder.kv_allocator import KvAllocator
from flashstream.kernels.cpu.device import CAPABILITIES, CpuDevice
from flashstream.kernels.cpu.runtime.library import OPTIONAL_UNITS, KernelLibrary, get_unit_name
from flashstream.kernels.cuda.runtime.driver import Driver
from flashstream.kernels.device import Device
from flashstream.planning.operations import find_required_operations
from flashstream.planning.options import PlanOptions
from flashstream.planning.plan import Plan
from flashstream.planning.planner import make_plan
from flashstream.planning.stored_model import StoredModel
from flashstream.store.roles import TableRole
from flashstream.streaming.disk_profile import measure_disk_profile
from flashstream.streaming.dry_run import DryRunReader
from flashstream.streaming.mirrors import MirrorSet
from flashstream.streaming.pass_memory import ElasticPassMemory, FixedPassMemory, PassMemory
from flashstream.streaming.reader import TableReader
from flashstream.streaming.usage import (
    load_predictor_parameters,
    save_predictor_parameters,
    save_usage,
)
from flashstream.streaming.weights import Weights
from flashstream.systems import machine
from flashstream.systems.hardware import Hardware
from flashstream.utils.terminal import print_note

CPU_ONLY = Hardware(CAPABILITIES)  # it has no disk profile, so every neuron is used


def measure_and_plan(model: StoredModel, options: PlanOptions, hardware: Hardware) -> Plan:
    """Make a plan, after measuring the disk if that could change it."""
    plan = make_plan(model, options, hardware)
    if not plan.needs_disk_profile:
        return plan
    shards = [model.open_shard(TableRole.FFN, layer) for layer in model.ffn_tables]
    disk = measure_disk_profile(load_base_kernels(), shards)
    return make_plan(model, options, replace(hardware, disk=disk))


def load_base_kernels(notify: Callable[[str], None] = lambda message: None) -> KernelLibrary:
    """Load the CPU kernels that every model needs, which include those of the drives."""
    return KernelLibrary(machine.get_kernel_directory(), (), notify)


def load_kernels(
    model: StoredModel, kv_bits: int = 16, notify: Callable[[str], None] = lambda message: None
) -> KernelLibrary:
    """Load the CPU kernels that `model` needs, compiling any that are not cached."""
    matrices = (m for entry in model.entries.values() for m in entry.table.matrices.values())
    matmul_units = {get_unit_name(matrix) for matrix in matrices if matrix.descriptor.has_weights}
    operations = find_required_operations(model.architecture, model.draft_architecture)
    optional = filter(None, map(OPTIONAL_UNITS.get, operations))
    units = {"rows_q8", f"kv{kv_bits}", *optional}
    return KernelLibrary(machine.get_kernel_directory(), matmul_units | units, notify)


def open_driver(cubin_names: Sequence[str]) -> Driver:
    from flashstream.kernels.cuda.runtime.cuda_driver import CudaDriver

    driver = CudaDriver(machine.get_kernel_directory())
    with ExitStack() as on_failure:
        on_failure.callback(driver.close)
        for name in cubin_names:
            driver.load_cubin(name)
        on_failure.pop_all()
    return driver


def _create_device(plan: Plan, cpu: CpuDevice, driver: Driver | None, cleanup: ExitStack) -> Device:
    if not (driver and (vram := plan.vram)):
        return cpu
    from flashstream.kernels.cuda.device import CudaDevice

    cleanup.callback(driver.close)
    gpu = CudaDevice(driver, vram.arena_bytes, vram.buffers, cpu)
    cleanup.callback(gpu.close)
    # A graph would not repeat the upload stream's copies. An FFN in RAM is a step on the host.
    gpu.context.can_capture = all(key.role is TableRole.FFN for key in plan.ram.blocks)
    return gpu


def _create_pass_memory(
    plan: Plan, device: Device, weights: Weights, pools: KvAllocator
) -> PassMemory:
    start, limits = device.memory.start, plan.ram.reservation_limits
    if plan.vram:
        return FixedPassMemory(limits, range(start, start + plan.vram.buffers.workspace))
    arena, floor = device.host_memory, start + plan.ram.floor
    return ElasticPassMemory(weights.cache, arena, limits, floor, lambda: pools.page_count)


def _persist_usage(model: StoredModel, weights: Weights, cleanup: ExitStack) -> None:
    experts = weights.experts
    if model.usage_counts is not None:
        experts.warm_cache(model.usage_counts)
    cleanup.callback(lambda: save_usage(model, experts.usage_counts, experts.reuse))


def assemble_decoder(
    model: StoredModel,
    plan: Plan,
    library: KernelLibrary,
    cleanup: ExitStack,
    cubin_names: Sequence[str] = (),
    dry_run_driver: Driver | None = None,
    notify: Callable[[str], None] = print_note,
) -> Decoder:
    """Build the decoder that `plan` describes. `cleanup` stops its threads and closes its files.

    A GPU loads `cubin_names` at once, and other kernels at their first launch.
    With a `dry_run_driver`, it reads no weights and leaves its arena untouched.
    """
    mirrors = MirrorSet(model, notify)
    if not dry_run_driver:
        mirrors.update(plan)  # first, while the budget can hold its buffers
    cpu = CpuDevice(library, plan.options.threads, plan.ram.arena_bytes)
    cleanup.callback(cpu.close)
    if not dry_run_driver:
        cpu.memory.populate(min(plan.ram.weights_end, plan.ram.arena_bytes), plan.options.threads)
    driver = dry_run_driver or (open_driver(cubin_names) if plan.gpu else None)
    device = _create_device(plan, cpu, driver, cleanup)
    reader_class = DryRunReader if dry_run_driver else TableReader
    reader = reader_class(model, plan.requirements.tables, device, mirrors, library)
    cleanup.callback(reader.close)
    weights, pools = Weights(plan, reader, device, library), KvAllocator(plan, device.memory.end)
    if plan.requirements.expert_tables and model.saves_usage:
        _persist_usage(model, weights, cleanup)
    memory = _create_pass_memory(plan, device, weights, pools)
    decoder = Decoder(plan.architecture, Resources(plan, device, weights, pools, memory))
    if decoder.expert_predictor and model.saves_usage:
        parameters = decoder.expert_predictor.table.parameters
        load_predictor_parameters(model, parameters)
        cleanup.callback(save_predictor_parameters, model, parameters)
    return decoder
