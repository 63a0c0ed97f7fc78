import pytest

from worker.backends.remote.constraints.llama_cpp_schemas import unenforced_keyword


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "integer", "minimum": 1, "title": "Age"}, None),
        ({"type": "object", "properties": {"not": {"enum": ["a"], "type": "string"}}, "required": ["not"]}, None),
        ({"type": ["string", "null"], "maxLength": 5}, None),
        ({"type": "array", "items": {"type": "number", "maximum": 1}}, "maximum"),
        ({"$defs": {"a": {"type": "integer", "multipleOf": 2}}, "$ref": "#/$defs/a"}, "multipleOf"),
        ({"anyOf": [{"type": "string", "format": "email"}]}, "format"),
        ({"type": "string", "pattern": "^a+$", "maxLength": 5}, "maxLength"),
        ({"type": "object", "required": ["a"]}, "required"),
        ({"type": "object", "properties": {}, "anyOf": [{}]}, "properties"),
    ],
)
def test_what_llama_cpp_would_skip_is_found(schema, keyword):
    assert unenforced_keyword(schema) == keyword
