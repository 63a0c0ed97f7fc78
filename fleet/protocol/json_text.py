"""JSON as it is stored, published and exported."""

import pydantic_core


def to_json(value: object) -> str:
    """It takes dataclasses too. JSON escapes NUL, which Postgres refuses in text and in jsonb."""
    return pydantic_core.to_json(value).decode()


def json_line(value: object) -> str:
    return one_line(to_json(value))


def one_line(json_text: str) -> str:
    """JSON that is one line even for readers that also break at Unicode's separators."""
    return json_text.replace("\u2028", r"\u2028").replace("\u2029", r"\u2029").replace("\x85", r"\u0085")
