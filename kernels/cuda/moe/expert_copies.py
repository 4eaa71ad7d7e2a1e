"""The GPU's `CopyQueue`: a stream with an event after each copy."""

from flashstream.kernels.cuda.runtime.driver import Driver
from flashstream.kernels.cuda.runtime.kernel import Copy
from flashstream.kernels.cuda.runtime.stream import Event, Stream

EVENT_COUNT = 512  # a reused event is only later than the one that it stands for


class CudaCopyQueue:
    """It calls the driver directly, as it runs between a layer's routing and its experts."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self.stream = driver, Stream(driver)
        self._events = [Event(driver) for _ in range(EVENT_COUNT)]
        self._queued_count = self._completed_count = 0

    def get_event(self, copy_number: int) -> Event:
        return self._events[copy_number % EVENT_COUNT]

    def copy(self, target: int, source: int, nbytes: int) -> int:
        driver, stream, number = self._driver, self.stream.handle, self._queued_count + 1
        driver.copy(stream, Copy(target, source, nbytes))
        driver.record_event(stream, self._events[number % EVENT_COUNT].handle)
        self._queued_count = number
        return number

    def poll(self) -> int:
        count = self._completed_count
        while count < self._queued_count and self.get_event(count + 1).is_complete():
            count += 1
        self._completed_count = count
        return count

    def synchronize(self) -> None:
        self.stream.synchronize()
        self._completed_count = self._queued_count
