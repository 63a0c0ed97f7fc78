"""`ScriptedEngine`, the HTTP side of the scripted server."""

import asyncio
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import nullcontext
from typing import Any, Self

import orjson
from aiohttp import web
from tokenizers import Tokenizer

from benchmarks.servers.scripted_engine.replies import Completion, Json, Reply, Request, error_body

_LOOPBACK = "127.0.0.1"
_GENERATING_PATHS = ("/completions", "/completion", "/generate")
_CONTEXT_TOKENS = 8192
_BACKLOG = 4096


class ScriptedEngine:
    """A context manager that serves on loopback, in a thread of its own. Its attributes may be changed at any time.

    With `slots`, only that many requests are answered at once, and the others wait their turn in silence.
    With `tokenizer`, it has vLLM's /tokenize and /detokenize, and its token ids are that tokenizer's.
    """

    def __init__(
        self,
        model: str = "scripted",
        owned_by: str = "scripted",
        api_key: str | None = None,
        slots: int | None = None,
        tokenizer: Tokenizer | None = None,
        port: int = 0,
    ) -> None:
        self.model = model
        self.owned_by = owned_by
        self.api_key = api_key
        self.port = port
        self.replies: deque[Reply] = deque()
        """The replies to the next requests for generation. When there are none, `script` is asked."""
        self.script: Callable[[Request], Reply] = lambda request: Reply()
        self.routes: dict[str, Callable[[Request], Any]] = {"/v1/models": self._list_models, "/health": lambda _: {}}
        """The other paths. Each function returns JSON, or a `Reply`."""
        self.requests: list[Request] = []
        """The requests for generation so far."""
        self.other_requests: list[Request] = []
        self.is_recording = True
        self.in_flight = 0
        self.peak_in_flight = 0
        self._slots = asyncio.Semaphore(slots) if slots else nullcontext()
        self._tokenizer = tokenizer
        self._token_id = functools.cache(self._first_token_id)
        if tokenizer:
            self.routes["/tokenize"] = functools.partial(_tokenize, tokenizer)
            self.routes["/detokenize"] = functools.partial(_detokenize, tokenizer)
        self._resumed = asyncio.Event()
        self._runner: web.ServerRunner | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="scripted engine", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @property
    def url(self) -> str:
        return f"http://{_LOOPBACK}:{self.port}/v1"

    def start(self) -> None:
        """Listen. After `stop`, the port is the same as before."""
        self._run(self._listen())

    def stop(self) -> None:
        """Drop all connections and refuse new ones, as a server does that has crashed."""
        self._run(self._drop_everything())

    def resume(self) -> None:
        """Let the replies that hang now go on."""
        self._run(self._resume())

    def _run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _listen(self) -> None:
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, _LOOPBACK, self.port, backlog=_BACKLOG).start()
        _, self.port = self._runner.addresses[0]

    async def _drop_everything(self) -> None:
        if self._runner is None or self._runner.server is None:
            return
        for site in self._runner.sites:
            await site.stop()
        for connection in self._runner.server.connections:
            if connection.transport:
                connection.transport.abort()
        await self._runner.cleanup()
        self._runner = None

    async def _resume(self) -> None:
        self._resumed.set()
        self._resumed = asyncio.Event()

    async def _handle(self, http: web.BaseRequest) -> web.StreamResponse:
        content = await http.content.read()
        body = orjson.loads(content) if content else None
        request = Request(http.path, http.query_string, http.headers, body, time.monotonic())
        is_generating = http.path not in self.routes and http.path.endswith(_GENERATING_PATHS)
        if self.is_recording:
            record = self.requests if is_generating else self.other_requests
            record.append(request)

        authorization = http.headers.get("Authorization", "")
        if self.api_key and authorization != f"Bearer {self.api_key}":
            # Real servers repeat a part of the key. This one repeats all of it.
            reply = Reply(status=401, body=f"Incorrect API key provided: {authorization.removeprefix('Bearer ')}.")
        elif is_generating:
            return await self._generate(http, request)
        elif http.path in self.routes:
            answer = self.routes[http.path](request)
            reply = answer if isinstance(answer, Reply) else Reply(body=answer)
        else:
            reply = Reply(status=404, body={"detail": "Not Found"})
        return await self._answer(http, request, reply)

    async def _generate(self, http: web.BaseRequest, request: Request) -> web.StreamResponse:
        reply = self.replies.popleft() if self.replies else self.script(request)
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        try:
            async with self._slots:
                return await self._answer(http, request, reply)
        except (asyncio.CancelledError, ConnectionError):
            request.was_abandoned = True
            raise
        finally:
            self.in_flight -= 1

    async def _answer(self, http: web.BaseRequest, request: Request, reply: Reply) -> web.StreamResponse:
        if reply.delay_s:
            await asyncio.sleep(reply.delay_s)
        if reply.status != 200 or reply.body is not None:
            return _plain_response(reply, reply.body)
        if reply.events is not None:
            return await self._stream(http, reply, reply.events)
        completion = Completion(request, reply, self._token_id)
        if reply.ignores_stream or not request.body.get("stream"):
            return _plain_response(reply, completion.whole())
        return await self._stream(http, reply, completion.events())

    async def _stream(self, http: web.BaseRequest, reply: Reply, events: Sequence[Json | bytes]) -> web.StreamResponse:
        frames = [event if isinstance(event, bytes) else b"data: %b\n\n" % orjson.dumps(event) for event in events]
        if reply.sends_done:
            frames.append(b"data: [DONE]\n\n")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", **reply.headers})
        await response.prepare(http)
        if not reply.event_delay_s and reply.cut_after is None and reply.hang_after is None:
            await response.write_eof(b"".join(frames))
            return response
        for count, frame in enumerate(frames):
            if count == reply.hang_after:
                await self._resumed.wait()
            await asyncio.sleep(reply.event_delay_s)
            if count == reply.cut_after and http.transport:
                http.transport.close()
                break
            await response.write(frame)
        return response

    def _list_models(self, request: Request) -> Json:
        model: Json = {"id": self.model, "object": "model", "created": 0, "owned_by": self.owned_by}
        if self.owned_by == "vllm":
            model |= {"root": self.model, "max_model_len": _CONTEXT_TOKENS}
        return {"object": "list", "data": [model]}

    def _first_token_id(self, piece: str) -> int:
        if self._tokenizer is None:
            return ord(piece[-1])
        return int(self._tokenizer.encode(piece, add_special_tokens=False).ids[0])


def _plain_response(reply: Reply, body: Any) -> web.Response:
    if reply.status != 200 and (body is None or isinstance(body, str)):
        body = error_body(reply.status, body or "The script says so.")
    content = body if isinstance(body, bytes) else orjson.dumps(body)
    headers = {"Content-Type": "application/json", **reply.headers}
    return web.Response(body=content, status=reply.status, headers=headers)


def _tokenize(tokenizer: Tokenizer, request: Request) -> Json:
    add_special_tokens = request.body.get("add_special_tokens", True)
    token_ids = tokenizer.encode(request.text, add_special_tokens=add_special_tokens).ids
    return {"tokens": token_ids, "count": len(token_ids), "max_model_len": _CONTEXT_TOKENS}


def _detokenize(tokenizer: Tokenizer, request: Request) -> Json:
    return {"prompt": tokenizer.decode(request.body["tokens"], skip_special_tokens=False)}
