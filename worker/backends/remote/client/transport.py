"""One try of a request over HTTP. It turns everything that can go wrong into a `FailedTryError` without secrets."""

import asyncio
import base64
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import aiohttp
import orjson

from engine.errors import RequestError
from worker.backends.remote.client.event_stream import Event, EventParser, EventTooLargeError
from worker.backends.remote.client.faults import FailedTryError, fault_of_event, fault_of_response, is_error_event
from worker.backends.remote.client.proxies import find_proxy
from worker.backends.remote.client.redaction import Redactor
from worker.backends.remote.server import Server

MOST_ANSWER_BYTES = 64 * 2**20
"""The limit for one event, and for an answer that is not a stream."""
_MOST_ERROR_BYTES = 2**20
_CONNECT_TIMEOUT_S = 30
_KEEP_ALIVE_S = 4
"""uvicorn and llama.cpp close an idle connection after 5 s, and a request that crosses with that is lost."""
_END_TIMEOUT_S = 1
_DONE = b"[DONE]"

TakeEvent = Callable[[dict[str, Any]], None]


class Transport:
    """The connections to one server. Its coroutines must all run on one event loop."""

    def __init__(self, server: Server) -> None:
        self._query = server.query
        self._proxy = find_proxy(server.url)
        self._headers = {"Content-Type": "application/json", "User-Agent": "tokenmill"}
        if server.api_key:
            self._headers["Authorization"] = f"Bearer {server.api_key}"
        self.redact = Redactor([server.api_key or "", *_secrets_of_proxy(self._proxy)]).redact
        self._session: aiohttp.ClientSession | None = None

    async def stream(self, url: str, body: dict[str, Any], take_event: TakeEvent) -> None:
        """Post `body`, and pass on each event of the answer until it ends."""
        async with self._exchange(url, body) as response:
            # Some servers ignore `stream`, and some label a stream wrongly, so the first bytes decide.
            start = b""
            while not start and not response.content.at_eof():
                start = (await response.content.readany()).lstrip()
            if start.startswith((b"{", b"[", b"<")):
                self._pass_on(await self._read_json(response, start), take_event)
            else:
                await self._read_events(response, start, take_event)

    async def fetch_json(self, url: str, body: Any) -> Any:
        """Post `body`, or get the URL if there is none. An answer without content gives None."""
        async with self._exchange(url, body) as response:
            return await self._read_json(response, b"")

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    @asynccontextmanager
    async def _exchange(self, url: str, body: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        if self._query:
            url += f"&{self._query}" if "?" in url else f"?{self._query}"
        method = "GET" if body is None else "POST"
        request = self._open_session().request(
            method, url, data=_encode(body), headers=self._headers, proxy=self._proxy, allow_redirects=False
        )
        try:
            async with request as response:
                if response.status >= 300:
                    content = await _read_up_to(response, _MOST_ERROR_BYTES)
                    raise fault_of_response(response.status, response.headers, content, self.redact)
                yield response
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            # The library's error may hold the URL and the headers, so it is not chained.
            raise self._fault_of_error(error) from None

    def _open_session(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_S),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._session

    async def _read_json(self, response: aiohttp.ClientResponse, start: bytes) -> Any:
        content = start + await _read_up_to(response, MOST_ANSWER_BYTES)
        if len(content) > MOST_ANSWER_BYTES:
            raise _too_large()
        if not content:
            return None
        try:
            return orjson.loads(content)
        except orjson.JSONDecodeError:
            raise FailedTryError("server", "answered with something that is not JSON", response.status) from None

    async def _read_events(self, response: aiohttp.ClientResponse, received: bytes, take_event: TakeEvent) -> None:
        parser = EventParser(MOST_ANSWER_BYTES)
        while received:
            try:
                events = parser.feed(received)
            except EventTooLargeError:
                raise _too_large() from None
            for event in events:
                if event.data.strip() == _DONE:
                    await _wait_for_end(response)
                    return
                self._take(event, take_event)
            received = await response.content.readany()
        for event in parser.finish():
            with suppress(orjson.JSONDecodeError):
                orjson.loads(event.data)
                self._take(event, take_event)

    def _take(self, event: Event, take_event: TakeEvent) -> None:
        try:
            value = orjson.loads(event.data)
        except orjson.JSONDecodeError:
            if event.name == b"error":
                raise fault_of_event(event.data.decode(errors="replace"), self.redact) from None
            if event.name == b"ping" or not event.data.strip():
                return
            # To skip it could leave a hole in the answer.
            raise FailedTryError("server", "sent an event that is not JSON") from None
        if event.name == b"error":
            raise fault_of_event(value, self.redact)
        if event.name != b"ping":
            self._pass_on(value, take_event)

    def _pass_on(self, value: Any, take_event: TakeEvent) -> None:
        for event in value if isinstance(value, list) else [value]:
            if not isinstance(event, dict):
                raise FailedTryError("server", "sent an event that is not a JSON object")
            if is_error_event(event):
                raise fault_of_event(event, self.redact)
            take_event(event)

    def _fault_of_error(self, error: Exception) -> FailedTryError:
        if isinstance(error, aiohttp.ClientHttpProxyError):
            kind: Any = "refused" if error.status == 407 else "connection"
            return FailedTryError(kind, f"cannot be reached, because the proxy answered {error.status}", error.status)
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            return FailedTryError("connection", f"accepted no connection within {_CONNECT_TIMEOUT_S} s")
        if isinstance(error, aiohttp.ClientConnectorError):
            route = " through the proxy" if self._proxy else ""
            return FailedTryError("connection", f"cannot be reached{route}: {self.redact(_cause(error))}")
        if isinstance(error, aiohttp.InvalidURL):
            return FailedTryError("connection", "cannot be reached, because its URL or the proxy's is not valid")
        if isinstance(error, aiohttp.ClientResponseError):
            return FailedTryError("connection", "answered with something that is not HTTP")
        return FailedTryError("connection", "closed the connection before its answer was complete")


def _secrets_of_proxy(proxy: str | None) -> list[str]:
    """The password in the proxy's URL, in each of the forms in which an error may repeat it."""
    credentials, _, _ = urlsplit(proxy or "").netloc.rpartition("@")
    if not credentials:
        return []
    user, _, password = credentials.partition(":")
    basic_token = base64.b64encode(unquote(f"{user}:{password}").encode()).decode()
    return [password or user, unquote(password or user), basic_token]


def _encode(body: Any) -> bytes | None:
    if body is None:
        return None
    try:
        return orjson.dumps(body, option=orjson.OPT_NON_STR_KEYS)
    except orjson.JSONEncodeError as error:
        raise RequestError(f"the request cannot be written as JSON: {error}") from None


async def _read_up_to(response: aiohttp.ClientResponse, most_bytes: int) -> bytes:
    """Read to the end, or to a little more than `most_bytes`."""
    content = bytearray()
    while len(content) <= most_bytes and (received := await response.content.readany()):
        content += received
    return bytes(content)


async def _wait_for_end(response: aiohttp.ClientResponse) -> None:
    """A connection can be used again only once its answer has ended, which may be a packet after the last event."""
    if response.content.is_eof():
        return
    with suppress(TimeoutError, aiohttp.ClientError):
        async with asyncio.timeout(_END_TIMEOUT_S):
            await response.content.wait_eof()


def _too_large() -> FailedTryError:
    return FailedTryError("server", f"sent more than {MOST_ANSWER_BYTES // 2**20} MiB in one piece")


def _cause(error: aiohttp.ClientConnectorError) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"{error.certificate_error}. SSL_CERT_FILE can name the certificates to trust"
    if isinstance(error.os_error, ConnectionError) and error.os_error.errno:
        return os.strerror(error.os_error.errno)  # asyncio replaces this text with the address.
    return str(error.os_error.strerror or error.os_error).rstrip(".")
