"""Lets a Pydantic class stand for the option `response_format`."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, PydanticUserError

from fleet.errors import InputError


def split_response_type(options: Mapping[str, Any]) -> tuple[dict[str, Any], type[BaseModel] | None]:
    """Return the options with the class replaced by its JSON schema, and the class if there was one.

    The schema is strict, so the model cannot invent keys that the class would drop.
    """
    response_type = options.get("response_format")
    if not isinstance(response_type, type):
        return dict(options), None
    if not issubclass(response_type, BaseModel):
        message = f"The class {response_type.__name__} is a response_format only if it derives from pydantic.BaseModel."
        raise InputError(message, code="invalid_option")
    try:
        schema = response_type.model_json_schema()
    except PydanticUserError as error:
        message = f"The class {response_type.__name__} has no JSON schema: {error.message}"
        raise InputError(message, code="invalid_option") from None
    response_format = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    return {**options, "response_format": response_format}, response_type
