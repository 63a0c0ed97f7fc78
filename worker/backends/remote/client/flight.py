"""`Flight`, the record of one request while it is in flight."""

from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class Flight:
    """A request is silent until its first output arrives, and streaming from then until it ends."""

    sent_at: float
    first_token_at: float | None = None
    has_ended: bool = False
