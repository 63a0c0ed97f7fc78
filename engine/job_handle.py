"""`Handle`, which `Engine.submit` returns: with it a caller streams, awaits or cancels one job."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue

from engine.errors import EngineError
from engine.results import Delta, Result
from engine.text.generation import Event, Listener


class Handle:
    """A submitted job. `start` takes a listener, starts the job and returns its id, which `cancel` takes."""

    def __init__(self, start: Callable[[Listener], int], cancel: Callable[[int], None]) -> None:
        self._deltas: SimpleQueue[Delta | None] = SimpleQueue()  # None follows the last delta.
        self._result: Future[Result] = Future()
        self._cancel = cancel
        self._job_id = start(self._on_event)

    def events(self) -> Iterator[Delta | Result]:
        """Yield each delta that has not been read yet, as it comes, and then the result."""
        while delta := self._deltas.get():
            yield delta
        self._deltas.put(None)  # Put the end back, so that a later call does not wait for ever.
        yield self.result()

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the job to end. After `timeout` seconds, raise TimeoutError and let the job go on."""
        return self._result.result(timeout)

    def cancel(self) -> None:
        """End the job. Its result keeps the text so far."""
        self._cancel(self._job_id)

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Delta):
            self._deltas.put(event)
            return
        if isinstance(event, Result):
            self._result.set_result(event)
        elif isinstance(event, EngineError):
            self._result.set_exception(event)
        self._deltas.put(None)
