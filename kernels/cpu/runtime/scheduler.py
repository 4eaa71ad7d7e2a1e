"""The compiled half of the thread pool. `control` is the address of its counters in `abi.py`.

Threads claim tasks one at a time, and any thread may dispatch the next launch, so none waits for a
thread that is asleep or busy. Task counters are monotonic, so a stale claim fails.
"""

from collections.abc import Callable

from flashstream.kernels.cpu.codegen import vector as v
from flashstream.kernels.cpu.codegen.targets import Target
from flashstream.kernels.cpu.codegen.vector import (
    I64,
    Value,
    as_int_pointer,
    call_routine,
    kernel_helper,
)
from flashstream.kernels.cpu.runtime import abi
from flashstream.kernels.cpu.runtime.abi import DISPATCH_LOCK, DISPATCHED, PUBLISHED, SUBMITTED
from flashstream.kernels.cpu.runtime.atomics import (
    atomic_add,
    atomic_load,
    atomic_store,
    read_ticks,
    release_lock,
    try_claim,
    try_lock,
)


@v.vectorised
def _run_task(launch: Value, task: Value, scratch: Value) -> None:
    # In every 64-bit C calling convention, a callee ignores surplus integer arguments.
    arguments = (v.load(I64, launch + 8 * word) for word in range(abi.ARGUMENTS, abi.LAUNCH_WORDS))
    v.call_indirect(v.load(I64, launch + 8 * abi.KERNEL), task, scratch, *arguments)


@kernel_helper
def _try_run_task(control: int, scratch: int) -> bool:
    if atomic_load(control, abi.CLAIMED) < atomic_load(control, PUBLISHED):
        _run_service(control, scratch, 0)
    task, fields = atomic_load(control, abi.CLAIMED), as_int_pointer(control)
    published = atomic_load(control, PUBLISHED)
    if task >= published:
        return False
    if try_claim(control, abi.CLAIMED, task):
        start_tick = fields[abi.LAUNCH_TICK]
        _run_task(fields[abi.CURRENT_LAUNCH], task - fields[abi.FIRST_TASK], scratch)
        if atomic_add(control, abi.FINISHED, 1) == published:
            atomic_add(control, abi.PARALLEL_TICKS, read_ticks(0) - start_tick)
    return True


@kernel_helper
def _is_between_launches(control: int) -> bool:
    return atomic_load(control, abi.FINISHED) == atomic_load(control, PUBLISHED)


@kernel_helper
def _has_pending_launch(control: int) -> bool:
    return atomic_load(control, DISPATCHED) < atomic_load(control, SUBMITTED)


@kernel_helper
def _can_dispatch(control: int) -> bool:
    return _has_pending_launch(control) and _is_between_launches(control)


@kernel_helper
def _has_completed(control: int, launch_count: int) -> bool:
    count = atomic_load(control, DISPATCHED)
    return count > launch_count or (count == launch_count and _is_between_launches(control))


@kernel_helper
def _get_queue_address(control: int, launch: int) -> int:
    return as_int_pointer(control)[abi.QUEUE] + launch % abi.QUEUE_CAPACITY * abi.LAUNCH_WORDS * 8


@kernel_helper
def _run_service(control: int, scratch: int, is_idle: int) -> None:
    fields = as_int_pointer(control)
    if fields[abi.SERVICE_FUNCTION]:
        state = fields[abi.SERVICE_STATE]
        call_routine(fields[abi.SERVICE_FUNCTION], state, scratch, read_ticks(0), is_idle)


@kernel_helper
def _needs_host(control: int) -> bool:
    """Return whether the queue is stalled, and its read service has stopped."""
    state = as_int_pointer(control)[abi.SERVICE_STATE]
    return atomic_load(control, abi.STALL_TICK) != 0 and state != 0 and atomic_load(state, 0) != 0


@kernel_helper
def _take_branch(control: int, launch: int) -> int:
    """Return the distance from the branch `launch` to the next launch, and time any stall."""
    fields, distance = as_int_pointer(control), as_int_pointer(launch)[abi.TASK_COUNT]
    is_taken = as_int_pointer(as_int_pointer(launch)[abi.TASK_MULTIPLIER])[0]
    if not is_taken and fields[abi.STALL_TICK]:
        fields[abi.STALL_TICKS] += read_ticks(0) - fields[abi.STALL_TICK]
        fields[abi.STALL_TICK] = 0
    elif is_taken and distance == -1 and not fields[abi.STALL_TICK]:
        fields[abi.STALL_TICK] = read_ticks(0)
    return distance if is_taken else 1


@kernel_helper
def _dispatch_launch(control: int, scratch: int) -> int:
    """Run or publish the next launch, and return the distance to the one after it."""
    fields = as_int_pointer(control)
    launch = _get_queue_address(control, atomic_load(control, DISPATCHED))
    task_count = as_int_pointer(launch)[abi.TASK_COUNT]
    if fields[abi.IS_DISCARDING]:
        fields[abi.STALL_TICK] = 0
        return 1
    if task_count < 0:
        return _take_branch(control, launch)
    multiplier = as_int_pointer(launch)[abi.TASK_MULTIPLIER]
    task_count *= as_int_pointer(multiplier)[0] if multiplier else 1
    if task_count == 1:
        if fields[abi.THREAD_COUNT] == 1:  # otherwise an idle thread does it
            _run_service(control, scratch, 0)
        _run_task(launch, 0, scratch)
    elif task_count:
        fields[abi.FIRST_TASK] = atomic_load(control, PUBLISHED)
        fields[abi.CURRENT_LAUNCH], fields[abi.LAUNCH_TICK] = launch, read_ticks(0)
        atomic_store(control, PUBLISHED, fields[abi.FIRST_TASK] + task_count)
    return 1


@kernel_helper
def _make_progress(control: int, scratch: int) -> bool:
    """Run a task, or else dispatch launches, or else serve reads and return False."""
    if _try_run_task(control, scratch):
        return True
    distance = -1
    if _can_dispatch(control) and try_lock(control, DISPATCH_LOCK):
        distance = 1
        while distance != -1 and _can_dispatch(control):
            distance = _dispatch_launch(control, scratch)
            atomic_store(control, DISPATCHED, atomic_load(control, DISPATCHED) + distance)
        release_lock(control, DISPATCH_LOCK)
    if distance == -1:
        _run_service(control, scratch, 1)
    return distance != -1


def make_pool_functions(target: Target) -> list[Callable[..., None]]:
    """Return the functions that `ThreadPool` calls. Launches are counted from the pool's start.

    Those that wait return early, with `IS_SUSPENDED` set, if a stall is long or needs the host.
    """
    pause = v.vectorised(target.pause)

    @kernel_helper
    def work_until(control: int, scratch: int, launch_count: int) -> bool:
        fields, start_tick = as_int_pointer(control), 0
        while not _has_completed(control, launch_count):
            if _make_progress(control, scratch):
                continue
            pause()
            stall_tick = atomic_load(control, abi.STALL_TICK)
            if stall_tick:
                start_tick = max(start_tick or read_ticks(0), stall_tick)
                is_long = read_ticks(0) - start_tick > fields[abi.SPIN_TICKS]
                if (is_long or _needs_host(control)) and not _has_completed(control, launch_count):
                    fields[abi.IS_SUSPENDED] = 1
                    return False
        return True

    def submit_launches(control: int, queued: int) -> None:
        atomic_add(control, SUBMITTED, queued - atomic_load(control, SUBMITTED))

    def wait_for_launches(control: int, scratch: int, queued: int, awaited: int) -> None:
        """Submit `queued` launches, and run tasks until the first `awaited` have completed."""
        atomic_add(control, SUBMITTED, queued - atomic_load(control, SUBMITTED))
        work_until(control, scratch, awaited)

    def replay_graph(
        control: int, scratch: int, queued: int, launches: int, breaks: int, index: int, start: int
    ) -> None:
        """Submit `queued` launches, then a graph's from break `index` to one whose flag is set.

        `start` is the position at which a suspended replay resumes, or 0.
        """
        atomic_add(control, SUBMITTED, queued - atomic_load(control, SUBMITTED))
        previous = as_int_pointer(breaks + 8 * (index - 1) * abi.BREAK_WORDS)
        position, is_running = max(previous[abi.BREAK_POSITION] if index else 0, start), True
        while True:
            fields = as_int_pointer(breaks + 8 * index * abi.BREAK_WORDS)
            while position < fields[abi.BREAK_POSITION]:
                is_running = work_until(control, scratch, queued + 1 - abi.USABLE_CAPACITY)
                if not is_running:
                    break
                slot = as_int_pointer(_get_queue_address(control, queued))
                for word in range(abi.LAUNCH_WORDS):
                    slot[word] = as_int_pointer(launches)[position * abi.LAUNCH_WORDS + word]
                position, queued = position + 1, atomic_add(control, SUBMITTED, 1)
            if is_running and fields[abi.BREAK_AWAITED]:
                awaited = queued - position + fields[abi.BREAK_AWAITED]
                is_running = work_until(control, scratch, awaited)
            if not is_running or as_int_pointer(fields[abi.BREAK_FLAG])[0]:
                as_int_pointer(control)[abi.BREAK_INDEX] = index
                as_int_pointer(control)[abi.REPLAY_POSITION] = position
                return
            index += 1

    def read_clock(out: int) -> None:
        as_int_pointer(out)[0] = read_ticks(0)

    def run_worker(control: int, scratch: int) -> None:
        """Run tasks until the queue has been empty for `SPIN_TICKS`, or the host has a stall."""
        last_busy, timeout_ticks = read_ticks(0), as_int_pointer(control)[abi.SPIN_TICKS]
        while True:
            if _make_progress(control, scratch):
                last_busy = read_ticks(0)
                continue
            if atomic_load(control, abi.IS_SUSPENDED) or _needs_host(control):
                return
            if _has_pending_launch(control):  # nothing would wake this thread for those
                last_busy = read_ticks(0)
            elif not 0 <= read_ticks(0) - last_busy < timeout_ticks:  # core clocks may differ
                return
            pause()

    return [submit_launches, wait_for_launches, replay_graph, read_clock, run_worker]
