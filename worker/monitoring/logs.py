"""A worker's log lines. They name runs and jobs, and hold no user's text and no password."""

import json
import logging
import re
import traceback
from datetime import UTC, datetime

from fleet.command_line.terminal import visible
from fleet.settings import masked


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        message = re.sub(r"[\w+]+://\S+", lambda url: masked(url[0]), record.getMessage())
        if record.exc_info and (error := record.exc_info[1]):  # Without its own message, which may quote a prompt.
            message += f"\n{''.join(traceback.format_tb(error.__traceback__))}{type(error).__name__}"
        names = {key: vars(record)[key] for key in ("run", "job") if key in vars(record)}
        moment = datetime.fromtimestamp(record.created, UTC)
        if self._as_json:
            head = {"time": moment.isoformat(), "level": record.levelname, "logger": record.name, "message": message}
            return json.dumps(head | names)
        tail = "".join(f" {key}={json.dumps(value, ensure_ascii=False)}" for key, value in names.items())
        return visible(f"{moment.astimezone():%Y-%m-%d %H:%M:%S} {record.levelname} {message}{tail}")


def set_up_logs(as_json: bool = False, verbose: bool = False) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("worker").setLevel(logging.DEBUG if verbose else logging.INFO)
