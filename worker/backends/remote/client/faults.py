"""Decides whose fault an error from a server is, and so whether the row fails, the call waits or the worker stops."""

import math
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any, Literal

import orjson

Kind = Literal["row", "refused", "rate_limit", "overload", "server", "unclear", "connection"]
"""What a failed try means.

row: the server will never take this request. refused: it will take none from this worker.
rate_limit and overload: it has too many requests. server: it has failed. connection: no answer came, or it was cut.
unclear: the status, such as 404, may be about this request or about all. Other requests show which.
"""

_LONGEST_RETRY_AFTER_S = 3600
_MOST_READ_CHARACTERS = 4000
_MOST_SHOWN_CHARACTERS = 500

_ROW_STATUSES = (400, 413, 422)
_REFUSING_STATUSES = (401, 402, 407)
_TIMEOUT_STATUSES = (408, 409, 425)
_OVERLOAD_STATUSES = (503, 529)
# An error inside a stream may have only a name.
_STATUS_OF_NAME = {
    "invalid_request_error": 400,
    "badrequesterror": 400,
    "context_length_exceeded": 400,
    "content_filter": 400,
    "validation": 422,
    "authentication_error": 401,
    "invalid_api_key": 401,
    "insufficient_quota": 429,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 529,
}

_TOO_LONG = re.compile(
    r"context_length_exceeded|exceed_context_size|(maximum|model's) (context|model) length|prompt is too long"
    r"|exceeds? the (\w+ ){0,2}context|longer than the (maximum|model)"
    r"|exceeds the maximum (allowed length|number of tokens)"
)
_MODERATED = re.compile(r"moderat|flagged|content.?(policy|filter|management)|guardrail|safety")
# These match only at the start of a message, because a server may go on to quote the row.
_BAD_ACCOUNT = re.compile(r"(incorrect|invalid) api.key|api key (not valid|expired)|your credit balance is too low")
_LARGER_THAN_QUOTA = re.compile(r"request too large")
_KV_CACHE_FULL = re.compile(r"context size has been exceeded")
_NO_SUCH_MODEL = re.compile(r"model_not_found|\bmodel\b.{0,200}(does not exist|not found)")
_TAG = re.compile(r"<[^<>]*>")


@dataclass(eq=False)
class FailedTryError(Exception):
    """Why one try has failed. It has no secret."""

    kind: Kind
    what: str
    """What the server did, as the rest of a sentence such as "The server ...", without a full stop."""
    status: int | None = None
    retry_after_s: float | None = None
    code: str = "invalid_request"
    """The error code of the job, if this is the row's fault."""
    had_output: bool = False


def fault_of_response(
    status: int, headers: Mapping[str, str], content: bytes, redact: Callable[[str], str]
) -> FailedTryError:
    """The fault that an answer with an error status stands for."""
    try:
        body = orjson.loads(content)
    except orjson.JSONDecodeError:
        body = _TAG.sub(" ", content.decode(errors="replace"))
    return _classify(status, _Report(body), f"answered {status}", read_retry_after(headers), redact)


def is_error_event(event: Mapping[str, Any]) -> bool:
    return bool(event.get("error")) or event.get("object") == "error"


def fault_of_event(event: Any, redact: Callable[[str], str]) -> FailedTryError:
    """The fault that an error in an answer with the status 200 stands for."""
    report = _Report(event)
    return _classify(report.status, report, "sent an error", None, redact)


def read_retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that the server asks a client to wait, up to an hour. A date is read by the server's own clock."""
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            seconds = float(headers[name]) * unit_s
            if math.isfinite(seconds) and seconds >= 0:
                return min(seconds, _LONGEST_RETRY_AFTER_S)
    retry_at = _read_date(headers.get("retry-after", ""))
    if retry_at is None:
        return None
    now = _read_date(headers.get("date", "")) or time.time()
    return min(max(0, retry_at - now), _LONGEST_RETRY_AFTER_S)


def _read_date(text: str) -> float | None:
    with suppress(ValueError, OverflowError):
        parts = parsedate_tz(text)
        if parts:
            return mktime_tz(parts)
    return None


class _Report:
    """The message and the names in an error's body, in any of the shapes that servers give it."""

    def __init__(self, body: Any) -> None:
        if isinstance(body, list) and body:
            body = body[0]
        if isinstance(body, dict) and isinstance(body.get("error"), dict):
            body = body["error"]
        fields = body if isinstance(body, dict) else {"message": body}
        message = fields.get("message") or fields.get("error") or fields.get("detail") or ""
        self.message = " ".join(str(message)[:_MOST_READ_CHARACTERS].split())
        self.names = [str(fields[key]).lower() for key in ("code", "type", "error_type") if fields.get(key)]

    @property
    def status(self) -> int:
        """The status that the error would have had outside a stream."""
        for name in self.names:
            if re.fullmatch(r"[45][0-9][0-9]", name):
                return int(name)
            if name in _STATUS_OF_NAME:
                return _STATUS_OF_NAME[name]
        return 500

    def starts_with(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.match(self.message.lower()))

    def mentions(self, pattern: re.Pattern[str]) -> bool:
        return any(pattern.search(text) for text in (*self.names, self.message.lower()))


def _classify(
    status: int, report: _Report, what: str, retry_after_s: float | None, redact: Callable[[str], str]
) -> FailedTryError:
    # A message is stored and printed, so it keeps no control characters.
    printable = "".join(filter(str.isprintable, report.message))
    message = redact(printable)[:_MOST_SHOWN_CHARACTERS].rstrip(". ")
    if 300 <= status < 400:
        what += ", a redirect, which is not followed because it could take the key elsewhere"
    elif message:
        what += f": {message}"
    fault = FailedTryError(_kind(status, report, retry_after_s), what, status, retry_after_s)
    if report.mentions(_TOO_LONG):
        fault.code = "context_length_exceeded"
    return fault


def _kind(status: int, report: _Report, retry_after_s: float | None) -> Kind:
    if status in _REFUSING_STATUSES or (status == 400 and report.starts_with(_BAD_ACCOUNT)):
        return "refused"
    if status in _ROW_STATUSES or (status in (403, 451) and report.mentions(_MODERATED)):
        return "row"
    if status == 404 and report.mentions(_NO_SUCH_MODEL):
        return "refused"
    if status == 429:
        if "insufficient_quota" in report.names and retry_after_s is None:
            return "refused"
        # OpenAI says this of a request that has more tokens than the account may use in a minute.
        if report.starts_with(_LARGER_THAN_QUOTA):
            return "row"
        return "rate_limit"
    # llama.cpp fails its running requests when they no longer fit into its KV cache together.
    if status in _OVERLOAD_STATUSES or report.starts_with(_KV_CACHE_FULL):
        return "overload"
    if status >= 500:
        return "server"
    if status in _TIMEOUT_STATUSES:
        return "connection"
    return "unclear"
