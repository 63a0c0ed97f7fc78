"""`Sender`, which tries each call until it is complete, and draws the conclusions from each failure."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from engine.errors import RequestError
from worker.backends.remote.client.call import Call
from worker.backends.remote.client.concurrency.controller import ConcurrencyController
from worker.backends.remote.client.errors import ServerRefusedError, ServerUnavailableError
from worker.backends.remote.client.faults import FailedTryError
from worker.backends.remote.client.flight import Flight
from worker.backends.remote.client.gate import Gate
from worker.backends.remote.client.outage import Outage
from worker.backends.remote.client.probe import Probe
from worker.backends.remote.client.refusals import explain_refusal
from worker.backends.remote.client.retries import Retries, Witnesses
from worker.backends.remote.client.stalls import StallWatch
from worker.backends.remote.client.transport import Transport
from worker.backends.remote.client.trouble import TroubleReport
from worker.backends.remote.server import Server

DEFAULT_STALL_TIMEOUT_S = 600
_PROBE_INTERVAL_S = 2


class Sender:
    """It runs on the client's event loop. `on_refusal` is told when the server will take no request at all."""

    def __init__(
        self,
        server: Server,
        transport: Transport,
        controller: ConcurrencyController,
        on_refusal: Callable[[ServerRefusedError], None],
    ) -> None:
        self.outage = Outage()
        self.gate = Gate(server.caps, controller, self.outage)
        self.trouble = TroubleReport(server.url)
        self.open_calls = 0
        self.resting_suspects = 0
        """How many calls that keep failing alone are waiting for their next try."""
        self.progress = 0
        """It rises with every event, and with every answer that settles a row."""
        self.output_tokens = 0
        self._server = server
        self._transport = transport
        self._controller = controller
        self._on_refusal = on_refusal
        self._stalls = StallWatch()
        self._witnesses = Witnesses()
        self._probe = Probe(server)
        self._probing: asyncio.Task[None] | None = None

    async def send(self, call: Call) -> None:
        self.open_calls += 1
        try:
            await self._try_until_complete(call)
        finally:
            self.open_calls -= 1
            self.trouble.note_no_longer_waiting(call)

    def tick(self, now: float) -> None:
        self.gate.tick(now)
        self._stalls.cut_stalled(now)
        self.trouble.tick(now, self._controller.in_flight, self.progress)

    async def _try_until_complete(self, call: Call) -> None:
        retries = Retries(self._witnesses)
        stall_timeout_s = self._server.stall_timeout_s or DEFAULT_STALL_TIMEOUT_S
        while True:
            try:
                await self._try(call, retries, stall_timeout_s)
                return
            except FailedTryError as error:
                fault = error
            if isinstance(fault, _StallError):
                stall_timeout_s *= 2  # The model may really need that long for this row.
            delay_s = retries.note_failure(time.monotonic(), fault, self.outage.is_on)
            self._raise_if_final(fault, retries)
            call.end_failed_try()
            self.trouble.note_waiting(call, fault, retries.is_suspect)
            if retries.needs_probe and (self._probing is None or self._probing.done()):
                self._probing = asyncio.create_task(self._send_probe())
            await self._rest(delay_s, retries.is_suspect)

    async def _try(self, call: Call, retries: Retries, stall_timeout_s: float) -> None:
        admission = await self.gate.enter(call.urgent, call.expected_tokens, is_first_retry=retries.failures == 1)
        flight = admission.flight
        fault = None
        try:
            await self._exchange(call, flight, stall_timeout_s)
            self._note_answer()
        except FailedTryError as error:
            fault = error
            fault.had_output = flight.first_token_at is not None
            raise
        except BaseException:
            if flight.first_token_at is not None:  # The backend has ended the call, such as at a stop string.
                self._note_answer()
            raise
        finally:
            was_turned_away = fault is not None and not fault.had_output
            self.gate.leave(admission, 0 if was_turned_away else call.used_tokens)
            if fault:
                self._note_fault(fault, flight, retries.is_suspect)
            self.gate.admit()

    async def _exchange(self, call: Call, flight: Flight, stall_timeout_s: float) -> None:
        """Send one request and read its answer. Raise FailedTryError unless the call is then complete."""
        deadline = asyncio.timeout(None)

        def cut() -> None:
            if not self._server.is_supervised:  # The worker restarts a server of its own that hangs.
                deadline.reschedule(0)

        def take_event(event: dict[str, Any]) -> None:
            watched.heard_at = time.monotonic()
            self.progress += 1
            token_count = call.take_event(event)
            if not token_count:
                return
            if flight.first_token_at is None:
                self.outage.note_first_token()
                self.trouble.note_no_longer_waiting(call)
            self.output_tokens += token_count
            self._controller.note_tokens(watched.heard_at, flight, token_count)

        watched = self._stalls.watch(flight, stall_timeout_s, cut)
        body = call.begin_try()
        try:
            async with deadline:
                await self._transport.stream(call.url, body, take_event)
            fault = FailedTryError("connection", "ended its answer before it was complete")
        except FailedTryError as error:
            fault = error
        except TimeoutError:
            fault = _StallError("connection", f"was silent on a request for {stall_timeout_s:g} s (--stall-timeout)")
        except ServerUnavailableError as error:
            detail = self._transport.redact(str(error)).rstrip(".")
            raise FailedTryError("server", f"gave an answer that cannot be used: {detail}", error.status) from None
        if not call.is_complete:
            raise fault

    def _note_answer(self) -> None:
        self._witnesses.answered += 1
        self.outage.note_answer()

    def _note_fault(self, fault: FailedTryError, flight: Flight, is_suspect: bool) -> None:
        """Slow all calls down, if the fault says something about the server."""
        now = time.monotonic()
        if fault.kind == "row":
            self.progress += 1
            self.outage.note_answer()
            return
        if is_suspect and fault.kind != "rate_limit":
            return
        self.outage.note_failure(now, now - flight.sent_at)
        if fault.kind in ("rate_limit", "overload"):
            self._controller.note_overload(now, fault.retry_after_s)
            self.outage.hold(now + (fault.retry_after_s or 0))

    def _raise_if_final(self, fault: FailedTryError, retries: Retries) -> None:
        if fault.kind == "refused":
            raise self._refuse(fault)
        if fault.kind == "row":
            raise RequestError(f"the server {fault.what}", fault.code)
        if retries.is_hopeless:
            message = f"the server answers other requests, but after {retries.failures} tries of this one it"
            code = fault.code if fault.kind == "unclear" else "server_error"
            raise RequestError(f"{message} {fault.what}", code)

    def _refuse(self, fault: FailedTryError) -> ServerRefusedError:
        refusal = explain_refusal(self._server, fault)
        self._on_refusal(refusal)
        return refusal

    async def _rest(self, seconds: float, is_suspect: bool) -> None:
        self.resting_suspects += is_suspect
        try:
            await asyncio.sleep(seconds)
        finally:
            self.resting_suspects -= is_suspect

    async def _send_probe(self) -> None:
        try:
            await self._try(self._probe, Retries(self._witnesses), DEFAULT_STALL_TIMEOUT_S)
            self.outage.note_answered_probe(time.monotonic())
        except FailedTryError as fault:
            self._probe.end_failed_try()
            if fault.kind != "row":
                self._witnesses.failed += 1
            # A 403 for a row may come from a firewall that dislikes its text. A 403 for this is about the key.
            if fault.status == 403:
                self._refuse(fault)
        await asyncio.sleep(_PROBE_INTERVAL_S)


class _StallError(FailedTryError):
    """A try was cut, because the server was silent for too long."""
