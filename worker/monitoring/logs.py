"""Formats a worker's log as text or as JSON. A line may name a run and a job, but holds no user's text or password."""

import json
import logging
import re
import traceback
from datetime import UTC, datetime

from fleet.command_line.terminal import visible
from fleet.settings import engine_api_key, masked

_URL = re.compile(r"[\w+]+://\S+")
_SHORTEST_SECRET_KEY = 8
"""A shorter key is a placeholder such as EMPTY, and masking it would garble ordinary words."""
_CONTEXT_FIELDS = ("run", "job")
"""A log call can give these through `extra`."""


def set_up_logs(as_json: bool = False, verbose: bool = False) -> None:
    """Send all logging, and Python's warnings, to stderr in the worker's format."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else _TextFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    level = logging.DEBUG if verbose else logging.INFO
    logging.getLogger("worker").setLevel(level)


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        local_time = datetime.fromtimestamp(record.created, UTC).astimezone()
        line = f"{local_time:%Y-%m-%d %H:%M:%S} {record.levelname} {_safe_message(record)}"
        for name, value in _context(record).items():
            line += f" {name}={json.dumps(value, ensure_ascii=False)}"
        return visible(line)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname,
            "logger": record.name,
            "message": _safe_message(record),
        }
        return json.dumps(fields | _context(record))


def _safe_message(record: logging.LogRecord) -> str:
    """The message with its passwords and the server's key masked, and then any exception's traceback and type.

    The exception's own message is left out, because it may quote a prompt.
    """
    message = _URL.sub(lambda url: masked(url.group()), record.getMessage())
    key = engine_api_key()
    if key and len(key) >= _SHORTEST_SECRET_KEY:
        message = message.replace(key, "***")
    if record.exc_info:
        _, error, _ = record.exc_info
        if error:
            frames = "".join(traceback.format_tb(error.__traceback__))
            message += f"\n{frames}{type(error).__name__}"
    return message


def _context(record: logging.LogRecord) -> dict[str, object]:
    return {name: getattr(record, name) for name in _CONTEXT_FIELDS if hasattr(record, name)}
