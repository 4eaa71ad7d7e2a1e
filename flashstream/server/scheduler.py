"""The thread that runs the model. Each pass advances all the running choices."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

from flashstream.chat.choice import Choice, ReplyDelta
from flashstream.decoder.decoder import NumericOverflow, PassAborted
from flashstream.errors import ContextError, StoreError
from flashstream.generation.engine import Engine
from flashstream.server import limits
from flashstream.server.delta_queue import DeltaQueue
from flashstream.server.errors import ApiError

POLL_INTERVAL_S = 1.0  # between checks of paused choices


@dataclass(eq=False)
class ScheduledChoice:
    choice: Choice
    queue: DeltaQueue


class Scheduler:
    def __init__(self, engine: Engine, parallel: int, notify: Callable[[str], None]) -> None:
        self._engine, self.parallel, self._notify = engine, parallel, notify
        self._max_running = parallel  # lower after a shared pass fails, until a choice ends
        self.waiting: deque[ScheduledChoice] = deque()
        self.running: list[ScheduledChoice] = []
        self.store_failure_time: float | None = None  # if the last pass failed to read the store
        self._callbacks: deque[tuple[Callable[[], None], Future[None]]] = deque()
        self._wakeup, self._is_closed = threading.Event(), False
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._wakeup.set()

    def submit(self, jobs: list[ScheduledChoice]) -> None:
        self.waiting.extend(jobs)
        self.wake()

    def run_between_passes(self, callback: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        self._callbacks.append((callback, future))
        self.wake()
        if not self._thread.is_alive():
            future.cancel()
        return future

    def close(self) -> None:
        self._is_closed = True
        self.wake()
        self._thread.join()
        while self._callbacks:
            self._callbacks.popleft()[1].cancel()

    def _retire(self, job: ScheduledChoice) -> None:
        self.running.remove(job)
        self._max_running = self.parallel
        self._engine.release(job.choice.sequence)

    def _check_cancellation(self, label: str, done: int, total: int) -> None:
        """Abort a long prefill once all of its clients have disconnected."""
        prefilling = [job for job in self.running if job.choice.sequence.is_prefilling]
        if self._is_closed or (prefilling and all(job.queue.is_disconnected for job in prefilling)):
            raise PassAborted

    def _step(self) -> None:
        sequences = [job.choice.sequence for job in self.running]
        try:
            if unfinished := [sequence for sequence in sequences if not sequence.finish_reason]:
                with suppress(PassAborted):
                    self._engine.step(unfinished, self._check_cancellation)
                    self.store_failure_time = None
        except (StoreError, OSError):
            self.store_failure_time = time.monotonic()
            raise
        except (ContextError, NumericOverflow):  # only a choice that fails alone is the cause
            if len(self.running) == 1:
                raise
            # Preempt the newest choice, which recomputes its KV cache later.
            self._engine.release(sequences[-1], cache_prefix=False)
            self.waiting.appendleft(self.running.pop())
            self._max_running = len(self.running)

    def _deliver(self, job: ScheduledChoice) -> None:
        try:
            delta: ReplyDelta | ApiError | None = job.choice.collect_delta()
        except Exception as error:  # it must not end the other choices
            delta = ApiError.from_exception(error)
        if isinstance(delta, ApiError) or (delta and delta.finish_reason):
            self._retire(job)
        if delta:
            job.queue.deliver(delta)

    def _run_callbacks(self) -> None:
        while self._callbacks:
            callback, future = self._callbacks.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(callback())
                except Exception as error:
                    future.set_exception(error)

    def _preempt_stalled(self) -> None:
        """Move the choices of stalled or disconnected clients to the front of the queue."""
        for job in self.running[::-1]:
            if job.queue.is_disconnected or job.queue.stalled_since:
                self.waiting.appendleft(job)
                self._retire(job)

    def _admit_waiting(self) -> None:
        for job in self.waiting.copy():
            stalled_since = job.queue.stalled_since
            if job.queue.is_disconnected:
                self.waiting.remove(job)
            elif stalled_since and time.monotonic() - stalled_since > limits.STALL_TIMEOUT_S:
                self.waiting.remove(job)
                error_message = f"the stream was not read for {limits.STALL_TIMEOUT_S} s"
                job.queue.deliver(ApiError(error_message, status=408))
            elif not stalled_since and len(self.running) < self._max_running:
                self.running.append(job)
                self.waiting.remove(job)

    def _run_iteration(self) -> None:
        self._wakeup.clear()
        self._run_callbacks()
        self._preempt_stalled()
        self._admit_waiting()
        if not (self.running or self._is_closed):
            self._wakeup.wait(POLL_INTERVAL_S if self.waiting else None)
        self._step()
        for job in list(self.running):
            self._deliver(job)

    def _run_loop(self) -> None:
        while not self._is_closed:
            try:
                self._run_iteration()
            except Exception as error:  # it ends the requests in that pass, and not the server
                self._notify(f"error: {error}")
                for job in list(self.running):
                    job.queue.deliver(ApiError(str(error) or type(error).__name__, status=500))
                    self._retire(job)
