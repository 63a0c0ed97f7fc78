"""Prices, budgets and costs: reading them as users type them, and showing them.

Every amount is a `Decimal`, so sums are exact. Amounts have no currency: a cost is in that of the prices.
"""

from collections.abc import Iterable
from decimal import ROUND_HALF_UP, Decimal, InvalidOperation
from typing import NamedTuple

from fleet.errors import InputError

Amount = str | float | Decimal | None
"""A number, a text such as "0.15", or None if nothing was given."""

NO_BUDGET = Decimal("Infinity")
"""What the budget "none" stands for. Giving it to a run removes the run's budget."""

_TOO_LARGE = Decimal("1e15")
_MOST_DECIMALS = 24
_LEAST_DECIMALS_SHOWN = 2
_LEAST_DIGITS_SHOWN = 4


class Prices(NamedTuple):
    """What a worker's tokens cost, for a million of each kind."""

    input: Decimal
    output: Decimal
    cached_input: Decimal


def parse_prices(input_price: Amount, output_price: Amount, cached_input_price: Amount = None) -> Prices | None:
    """Read --input-price, --output-price and --cached-input-price. Return None if none of them was given."""
    if input_price is None and output_price is None and cached_input_price is None:
        return None
    if input_price is None or output_price is None:
        raise InputError(
            "A worker with prices needs both --input-price and --output-price. Give 0 for tokens that are free.",
            code="invalid_price",
        )
    if cached_input_price is None:
        cached_input_price = input_price
    return Prices(
        input=_parse_price("--input-price", input_price),
        output=_parse_price("--output-price", output_price),
        cached_input=_parse_price("--cached-input-price", cached_input_price),
    )


def parse_budget(budget: Amount) -> Decimal | None:
    """Read a run's budget. The text "none" gives `NO_BUDGET`."""
    if budget is None:
        return None
    if str(budget).strip().lower() == "none":
        return NO_BUDGET
    amount = _parse_amount(budget)
    if not amount:
        raise InputError(
            f"{str(budget)!r:.60} is not a valid budget. Give a number above zero, without a currency sign, such as 20"
            ' or 0.50. The budget "none" sets no limit.',
            code="invalid_budget",
        )
    return amount


def total_cost(costs: Iterable[Decimal | None]) -> Decimal | None:
    """The sum of the costs that are known, or None if none is."""
    known = [cost for cost in costs if cost is not None]
    if not known:
        return None
    return sum(known, Decimal(0))


def exact_text(amount: Decimal) -> str:
    """Write an amount with all its digits, and with at least two decimals: "5.00", or "0.0123"."""
    whole, _, decimals = f"{amount:f}".partition(".")
    return f"{whole}.{decimals.rstrip('0').ljust(_LEAST_DECIMALS_SHOWN, '0')}"


def rounded_text(amount: Decimal) -> str:
    """Write an amount for a table. A small one gets more decimals, so that it never looks like zero."""
    decimals = max(_LEAST_DECIMALS_SHOWN, _LEAST_DIGITS_SHOWN - 1 - amount.adjusted())
    return exact_text(amount.quantize(Decimal(1).scaleb(-decimals), ROUND_HALF_UP))


def json_number(amount: Decimal | None) -> float | None:
    """An amount for `--json`. A float is written with the amount's own digits, if those are 15 at most."""
    if amount is None:
        return None
    return float(amount)


def _parse_price(flag: str, price: str | float | Decimal) -> Decimal:
    amount = _parse_amount(price)
    if amount is None:
        raise InputError(
            f"{flag} is {str(price)!r:.60}, which is not a valid price. Give the price of a million tokens as a number"
            " that is zero or more, without a currency sign, such as 0.15.",
            code="invalid_price",
        )
    return amount


def _parse_amount(given: object) -> Decimal | None:
    """Return None for anything but a number from zero up that has a sensible size."""
    try:
        amount = Decimal(str(given))  # A float goes through its text, so that 0.1 is a tenth exactly.
    except InvalidOperation:
        return None
    if not amount.is_finite() or amount.is_signed() or amount >= _TOO_LARGE:
        return None
    if abs(int(amount.as_tuple().exponent)) > _MOST_DECIMALS:
        return None
    return amount
