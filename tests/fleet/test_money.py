"""Reading prices and budgets, and writing amounts."""

from decimal import Decimal

import pytest

from fleet.errors import InputError
from fleet.money import NO_BUDGET, Prices, exact_text, parse_budget, parse_prices, rounded_text

NOT_AMOUNTS = ["-1", "-0", "inf", "NaN", "sNaN", float("inf"), float("nan"), "", "$5", "1,50", "1e400", "1e-400", True]


def test_cached_tokens_cost_the_input_price_unless_they_have_their_own():
    assert parse_prices(None, None) is None
    assert parse_prices(0.1, "0.60") == Prices(Decimal("0.1"), Decimal("0.6"), Decimal("0.1"))
    assert parse_prices("1", 0, 0) == Prices(1, 0, 0)


@pytest.mark.parametrize("given", [("1", None, None), (None, 0, None), (None, None, "1"), ("1", None, "1")])
def test_half_a_price_list_is_refused(given):
    with pytest.raises(InputError, match="both --input-price and --output-price"):
        parse_prices(*given)


@pytest.mark.parametrize("bad", NOT_AMOUNTS)
def test_a_bad_price_is_refused_by_its_flag(bad):
    cases = {"--input-price": (bad, 1, 1), "--output-price": (1, bad, 1), "--cached-input-price": (1, 1, bad)}
    for flag, given in cases.items():
        with pytest.raises(InputError, match=f"^{flag} is") as caught:
            parse_prices(*given)
        assert caught.value.code == "invalid_price"


@pytest.mark.parametrize("bad", [*NOT_AMOUNTS, 0, "0.00"])
def test_a_bad_budget_is_refused(bad):
    with pytest.raises(InputError) as caught:
        parse_budget(bad)
    assert caught.value.code == "invalid_budget"


def test_a_budget_is_a_number_or_none():
    assert [parse_budget(given) for given in (None, "None", 0.3, " 2e1")] == [None, NO_BUDGET, Decimal("0.3"), 20]


@pytest.mark.parametrize(
    ("amount", "exact", "rounded"),
    [
        ("0.000000", "0.00", "0.00"),
        ("2E+1", "20.00", "20.00"),
        ("1234.565000", "1234.565", "1234.57"),
        ("0.123456", "0.123456", "0.1235"),
        ("1.5E-7", "0.00000015", "0.00000015"),
    ],
)
def test_an_amount_is_written_without_an_exponent_and_never_rounded_to_zero(amount, exact, rounded):
    assert exact_text(Decimal(amount)) == exact
    assert rounded_text(Decimal(amount)) == rounded
