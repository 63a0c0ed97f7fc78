"""Checks rows as an enqueue does, for the tests that need no server."""

import json
from contextlib import closing
from types import SimpleNamespace

from fleet.protocol.jobs import Request
from producer.intake.request import EnqueueRequest
from producer.intake.spool import Spool
from producer.progress import ProgressReporter


def check(rows, cutter=None, **keywords):
    """Return what is known of the input. Each of its lists has an item for each valid job."""
    with closing(Spool(EnqueueRequest.from_arguments(rows, {}, **keywords))) as spool:
        spool.fill(ProgressReporter(None, "checking", None), cutter)
        jobs = list(spool.valid_jobs())
    requests = [Request.loads(job.request_json) for job in jobs]
    return SimpleNamespace(
        ids=[json.loads(job.custom_id_json) for job in jobs],
        inputs=[json.loads(job.input_json) for job in jobs],
        prompts=[request.prompt for request in requests],
        options=[request.options.given() for request in requests],
        total=spool.total,
        digest=spool.digest.hexdigest(),
        schema=spool.input_schema,
    )


def said(messages):
    """Messages in a short form, such as "user: Hi"."""
    return [f"{message['role']}: {message['content']}" for message in messages]
