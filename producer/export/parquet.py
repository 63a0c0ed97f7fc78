"""Writes rows as Parquet. The schema depends on the export's flags, and never on the jobs' options or results."""

from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from fleet.protocol.json_text import to_json_with_fragments
from producer.export.rows import Row

_ROW_GROUP_BYTES = 32 * 1024 * 1024

_TOKEN_IDS = pa.list_(pa.int32())
_TOKEN_FIELDS = {"token": pa.string(), "token_id": pa.int32(), "logprob": pa.float64()}
_LOGPROBS = pa.list_(pa.struct({**_TOKEN_FIELDS, "top_logprobs": pa.list_(pa.struct(_TOKEN_FIELDS))}))
_CHOICE_FIELDS = {
    "index": pa.int64(),
    "text": pa.string(),
    "finish_reason": pa.string(),
    "token_ids": _TOKEN_IDS,
    "logprobs": _LOGPROBS,
    "reasoning": pa.string(),
}
_USAGE_FIELDS = {
    "prompt_tokens": pa.int64(),
    "completion_tokens": pa.int64(),
    "total_tokens": pa.int64(),
    "cached_tokens": pa.int64(),
    "time_to_first_token_s": pa.float64(),
}
_COMMON_FIELDS = {
    "model": pa.string(),
    "revision": pa.string(),
    "seed": pa.int64(),
    "error": pa.struct({"code": pa.string(), "message": pa.string()}),
    "prompt_token_ids": _TOKEN_IDS,
    "prompt_logprobs": _LOGPROBS,
    "truncated_tokens": pa.int64(),
    "messages": pa.list_(pa.struct({"role": pa.string(), "content": pa.string()})),
    "input": pa.string(),  # This is JSON text, since input rows need not agree on their columns.
    "warnings": pa.list_(pa.string()),
    "seen_prompt": pa.string(),  # This is JSON text too, since it is either a text or messages.
}
_JOB_SCHEMA = pa.schema(
    {
        "custom_id": pa.string(),
        "status": pa.string(),
        "text": pa.string(),
        "finish_reason": pa.string(),
        "choices": pa.list_(pa.struct(_CHOICE_FIELDS)),
        "usage": pa.struct(_USAGE_FIELDS),
        **_COMMON_FIELDS,
    }
)
_CHOICE_SCHEMA = pa.schema(
    {"custom_id": pa.string(), "job_id": pa.string(), "status": pa.string(), **_CHOICE_FIELDS, **_COMMON_FIELDS}
)


class ParquetWriter:
    """Gathers rows into row groups, and writes them to an open file. The file is not valid before `close`."""

    def __init__(self, file: IO[bytes], per_choice: bool, with_prompt: bool) -> None:
        self._schema = _CHOICE_SCHEMA if per_choice else _JOB_SCHEMA
        if with_prompt:
            self._schema = self._schema.append(pa.field("rendered_prompt", pa.string()))
        self._writer = pq.ParquetWriter(file, self._schema, compression="zstd")
        self._batches: list[pa.RecordBatch] = []
        self._buffered_bytes = 0

    def write(self, rows: list[Row]) -> None:
        for row in rows:
            if "seen_prompt" in row:
                row["seen_prompt"] = to_json_with_fragments(row["seen_prompt"])
        batch = pa.RecordBatch.from_pylist(rows, self._schema)
        self._batches.append(batch)
        self._buffered_bytes += batch.nbytes
        if self._buffered_bytes > _ROW_GROUP_BYTES:
            self._write_row_group()

    def close(self) -> None:
        self._write_row_group()
        self._writer.close()

    def _write_row_group(self) -> None:
        if not self._batches:
            return
        table = pa.Table.from_batches(self._batches)
        # The buffer is emptied first, so that `close` does not try again after a write has failed.
        self._batches = []
        self._buffered_bytes = 0
        self._writer.write_table(table)
