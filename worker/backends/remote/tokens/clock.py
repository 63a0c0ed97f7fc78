"""The time that counts against the timeout of a job on a server."""


class JobClock:
    """Counts only the time between two events of one request, and counts it once however many requests a job has.

    That leaves out the worker's queue, the server's queue, and any outage or hang.
    """

    def __init__(self, earlier_s: float) -> None:
        self.elapsed_s = earlier_s
        self.time_to_first_token_s: float | None = None
        self._earlier_s = earlier_s
        self._counted_until = 0.0

    def count(self, previous_event_at: float, now: float) -> None:
        self.elapsed_s += now - max(previous_event_at, self._counted_until)
        self._counted_until = now

    def record_first_token(self, waited_s: float) -> None:
        """Set the time to the first token, unless it is set already."""
        if self.time_to_first_token_s is None:
            self.time_to_first_token_s = self._earlier_s + waited_s

    def start_over(self) -> None:
        """Forget the time of tokens that have been lost."""
        self.elapsed_s = self._earlier_s
