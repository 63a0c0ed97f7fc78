"""A caller's hold on one job."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue

from engine.errors import EngineError
from engine.results import Delta, Result
from engine.text.generation import Event, Listener


class Handle:
    def __init__(self, start: Callable[[Listener], int], cancel: Callable[[int], None]) -> None:
        self._deltas: SimpleQueue[Delta | None] = SimpleQueue()
        self._result: Future[Result] = Future()
        self._cancel = cancel
        self._job_id = start(self._listen)

    def events(self) -> Iterator[Delta | Result]:
        """Each delta that has not been read yet, as it comes, and then the result."""
        yield from iter(self._deltas.get, None)
        self._deltas.put(None)
        yield self.result()

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the job's end. After `timeout` seconds, raise TimeoutError and let the job go on."""
        return self._result.result(timeout)

    def cancel(self) -> None:
        """End the job. Its result keeps the text so far."""
        self._cancel(self._job_id)

    def _listen(self, event: Event) -> None:
        if isinstance(event, Delta):
            self._deltas.put(event)
            return
        if isinstance(event, Result):
            self._result.set_result(event)
        elif isinstance(event, EngineError):
            self._result.set_exception(event)
        self._deltas.put(None)
