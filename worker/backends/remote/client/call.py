"""`Call`, the interface between a backend and the client that sends its requests."""

from typing import Any, Protocol


class Call(Protocol):
    """One streamed request for a job, which the client tries until it is complete.

    The client calls every method on its event loop. What a method raises ends the call, and reaches the backend.
    The exception is a ServerUnavailableError from `take_event`, which has the call tried again as after a 5xx.
    """

    url: str
    urgent: bool
    """Whether it goes ahead of the calls that wait."""

    @property
    def expected_tokens(self) -> int:
        """About how many tokens its prompt and its output will have. --tokens-per-minute sets that many aside."""

    @property
    def used_tokens(self) -> int:
        """How many tokens the prompt and the output of the latest try have had."""

    @property
    def is_complete(self) -> bool:
        """Whether the answer is whole. A stream that ends before that has been cut."""

    def begin_try(self) -> dict[str, Any]:
        """Return the body of a try that is about to be sent. A later try may go on where an earlier one was cut."""

    def take_event(self, event: dict[str, Any]) -> int:
        """Take one server-sent event, and return about how many output tokens it has.

        A server that answers with plain JSON gives one event with all of it. Events with an error do not come here.
        """

    def end_failed_try(self) -> None:
        """Note that a try was refused or cut through no fault of the job. The call waits, and is then tried again."""
