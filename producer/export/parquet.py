"""Rows as Parquet. The schema is fixed, so it is the same whatever the jobs asked for and however they ended."""

from typing import IO

import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from producer.export.shapes import Row

_GROUP_BYTES = 32 << 20

_TEXT, _COUNT, _IDS = pa.string(), pa.int64(), pa.list_(pa.int32())
_TOKEN = {"token": _TEXT, "token_id": pa.int32(), "logprob": pa.float64()}
_LOGPROBS = pa.list_(pa.struct(_TOKEN | {"top_logprobs": pa.list_(pa.struct(_TOKEN))}))
_CHOICE = {"index": _COUNT, "text": _TEXT, "finish_reason": _TEXT}
_CHOICE |= {"token_ids": _IDS, "logprobs": _LOGPROBS, "reasoning": _TEXT}
_USAGE = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens", "cached_tokens"), _COUNT)
_OF_JOB = {
    "model": _TEXT,
    "revision": _TEXT,
    "seed": _COUNT,
    "error": pa.struct({"code": _TEXT, "message": _TEXT}),
    "prompt_token_ids": _IDS,
    "prompt_logprobs": _LOGPROBS,
    "truncated_tokens": _COUNT,
    "messages": pa.list_(pa.struct({"role": _TEXT, "content": _TEXT})),
    "input": _TEXT,  # JSON, since rows need not agree on their columns
}
_JOBS = pa.schema(
    dict.fromkeys(("custom_id", "status", "text", "finish_reason"), _TEXT)
    | {"choices": pa.list_(pa.struct(_CHOICE)), "usage": pa.struct(_USAGE | {"time_to_first_token_s": pa.float64()})}
    | _OF_JOB
)
_CHOICES = pa.schema(dict.fromkeys(("custom_id", "job_id", "status"), _TEXT) | _CHOICE | _OF_JOB)


class ParquetRows:
    def __init__(self, file: IO[bytes], per_choice: bool) -> None:
        self._schema = _CHOICES if per_choice else _JOBS
        self._writer = ParquetWriter(file, self._schema, compression="zstd")
        self._batches: list[pa.RecordBatch] = []
        self._bytes = 0

    def write(self, rows: list[Row]) -> None:
        self._batches.append(pa.RecordBatch.from_pylist(rows, self._schema))
        self._bytes += self._batches[-1].nbytes
        if self._bytes > _GROUP_BYTES:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        batches, self._batches, self._bytes = self._batches, [], 0
        if batches:
            self._writer.write_table(pa.Table.from_batches(batches))
