"""Makes stored jobs for tests of exports."""

import json
from dataclasses import replace

from pyarrow import parquet

from engine.options import parse_options
from engine.prompts import Chat
from engine.results import Choice, Result, Usage
from fleet.protocol.jobs import dump_options, dump_request
from fleet.protocol.results import JobRecord, dump_result, for_storage

QUESTION = {"role": "user", "content": "Name a river."}
ANSWER = {"role": "assistant", "content": "The Nile."}
CHAT = Chat((QUESTION,))
RENDERED = "<user>Name a river.<assistant>"
RESULT = Result((Choice(0, "The Nile.", "stop"),), Usage(5, 3, 8, 0, 0.5), revision="r", rendered_prompt=RENDERED)
JSON_ANSWER = {"response_format": {"type": "json_object"}}


def job(prompt=CHAT, options=None, input_json='{"q": "river"}', **changes):
    """A job that succeeded. The keywords change its result."""
    result = for_storage(replace(RESULT, **changes), 1, prompt, ())
    request = dump_request(prompt, dump_options(parse_options(options or {})), False)
    return JobRecord(0, '""', 7, input_json, dump_result(result), request)


def answers(*texts, **keywords):
    """A job with these choices. One that ends in three dots was cut off."""
    choices = [Choice(index, text, "length" if text.endswith("...") else "stop") for index, text in enumerate(texts)]
    return job(choices=tuple(choices), **keywords)


def rows_of(exported):
    if exported.files[0].suffix == ".parquet":
        return [row for path in exported.files for row in parquet.read_table(path).to_pylist()]
    return [json.loads(line) for path in exported.files for line in path.read_text().splitlines()]
