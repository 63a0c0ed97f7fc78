"""The settings and the strategies that the fuzz tests share. FUZZ_EXAMPLES=5000 makes them search for longer."""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

fuzz = settings(
    derandomize=True,
    deadline=None,
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "30")),
    suppress_health_check=list(HealthCheck),
)


def texts_of(*pieces, max_size=12):
    """Texts that are put together from these pieces."""
    return st.lists(st.sampled_from(pieces), max_size=max_size).map("".join)


def json_values(texts, keys=None, max_leaves=8):
    scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
    keys = texts if keys is None else keys
    return st.recursive(
        scalars,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=max_leaves,
    )
