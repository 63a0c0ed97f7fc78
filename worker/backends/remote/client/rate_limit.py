"""`RateLimit`, which keeps the requests or the tokens of any minute within a cap, and spreads them over it."""

from collections import deque
from dataclasses import dataclass

_MINUTE_S = 60
_MARGIN_S = 0.25
"""A charge counts for this much longer than a minute, since requests take different times to reach the server."""
_BURST_S = 0.25
"""After a pause, the share of this many seconds may be used at once."""


@dataclass(slots=True)
class Charge:
    """What one request counts for."""

    at: float
    amount: float
    has_lapsed: bool = False


class RateLimit:
    """A log of the last minute enforces the cap, and a token bucket sets the pace. The caller gives the time."""

    def __init__(self, per_minute: float) -> None:
        self._per_minute = per_minute
        self._per_second = per_minute / _MINUTE_S
        self._charges: deque[Charge] = deque()
        self._charged = 0.0
        self._balance = 0.0
        self._refilled_at: float | None = None

    def allows(self, now: float, amount: float) -> bool:
        """Whether `amount` may be used now. More than the whole cap is allowed once the last minute is empty."""
        self._advance(now)
        if self._balance < 0:
            return False
        return not self._charges or self._charged + amount <= self._per_minute

    def charge(self, now: float, amount: float) -> Charge:
        self._advance(now)
        charge = Charge(now, amount)
        self._charges.append(charge)
        self._charged += amount
        self._balance -= amount
        return charge

    def settle(self, charge: Charge, amount: float) -> None:
        """Replace an estimate with what was really used."""
        refund = charge.amount - amount
        charge.amount = amount
        self._balance = min(self._balance + refund, self._per_minute)
        if not charge.has_lapsed:
            self._charged -= refund
        # A request that used nothing must not hold up one that needs an empty minute.
        while self._charges and not self._charges[-1].amount:
            self._charges.pop().has_lapsed = True

    def _advance(self, now: float) -> None:
        most_saved = self._per_second * _BURST_S
        if self._refilled_at is not None and self._balance < most_saved:
            refill = (now - self._refilled_at) * self._per_second
            self._balance = min(self._balance + refill, most_saved)
        self._refilled_at = now
        while self._charges and self._charges[0].at + _MINUTE_S + _MARGIN_S <= now:
            lapsed = self._charges.popleft()
            lapsed.has_lapsed = True
            self._charged -= lapsed.amount
