"""The fleet from Python. Heavy libraries are imported only where needed, so that `producer status` is quick."""

import inspect
import json
import sys
import time
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from fleet.durations import Duration, parse_duration
from fleet.errors import InputError
from fleet.settings import Settings, model_name
from fleet.store import runs
from fleet.store.reports import Grouping, UsageRow, read_usage
from fleet.store.runs import Priority
from producer.export.plan import check_names
from producer.link import Link
from producer.run import Run
from producer.session import Session, SessionState

if TYPE_CHECKING:
    from fleet.protocol.jobs import Request
    from producer.counting import Count
    from producer.intake.order import Order
    from producer.intake.source import Rows

_PREVIEW_ROWS = 3


class Client:
    """Queues runs and reads them. `close`, or the end of Python, stops the servers and workers that it started."""

    def __init__(self, settings: Settings | None = None, *, engine_flags: Mapping[str, object] | None = None) -> None:
        """`settings` name the servers and folders. By default they come from the TOKENMILL_* variables.

        `engine_flags` are for the workers that this client starts, such as {"quantize": "int8"}.
        """
        if engine_flags:
            from fleet.command_line.engine_flags import check_flag_names

            check_flag_names(engine_flags)
        self._link = Link(settings or Settings.from_environment(), engine_flags)
        self._model: str | None = None
        weakref.finalize(self, self._link.close)

    @classmethod
    def local(
        cls, model: str, settings: Settings | None = None, *, engine_flags: Mapping[str, object] | None = None
    ) -> Self:
        """Start the local servers and a worker for each device, and return once `model` is loaded."""
        client = cls(settings, engine_flags=engine_flags)
        try:
            client._model = model_name(str(model))
            if not client._link.fleet.home:
                raise InputError("TOKENMILL_DATABASE_URL names a fleet that is not local. Use Client(), or unset it.")
            client._link.keep_providing(client._model)
            supply = client._link.supply(client._model)
            while supply.check():
                time.sleep(0.1)
        except BaseException:
            client.close()
            raise
        return client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._link.close()

    def enqueue(
        self,
        rows: "Rows",
        model: str | None = None,
        *,
        name: str | None = None,
        template: str | None = None,
        system: str | None = None,
        id_field: str | None = None,
        chat: bool = False,
        limit: int | None = None,
        skip_invalid: bool = False,
        seed: int | None = None,
        priority: Priority | None = None,
        timeout: Duration = None,
        deadline: Duration = None,
        **options: Any,
    ) -> Run:
        """Queue a path, glob or URL, or any iterable of dicts. `options` are defaults, which a row overrides."""
        from producer.intake.order import make_order

        of_run: Any = {"name": name, "limit": limit, "skip_invalid": skip_invalid, "seed": seed, "priority": priority}
        recipe = (template, system, id_field, chat, timeout, deadline)
        return self.submit(make_order(rows, options, *recipe, model=str(model) if model else self._model, **of_run))

    def submit(self, order: "Order") -> Run:
        from producer.intake.enqueue import checked, enqueue

        with checked(order) as spool:
            return Run(self, self._link, *enqueue(self._link.fleet, order, spool))

    def preview(self, rows: "Rows | Order", **keywords: Any) -> list[tuple[str, "Request"]]:
        """The ids and requests of the first jobs that `enqueue` would make. This needs no server."""
        from fleet.protocol.jobs import Request
        from producer.intake.enqueue import checked

        order = _order(rows, keywords)
        with checked(replace(order, limit=order.limit or _PREVIEW_ROWS)) as spool:
            return [(json.loads(job[2]), Request.loads(job[5])) for job in spool.jobs() if job[5]]

    def count(self, rows: "Rows | Order", model: str | None = None, **keywords: Any) -> "Count":
        """The tokens of the jobs that `enqueue` would make. This loads no weights."""
        from producer.counting import count_tokens
        from producer.intake.enqueue import checked, model_of_workers

        order = _order(rows, keywords)
        with checked(order) as spool:
            named = model or order.model or self._model or spool.model() or model_of_workers(self._link.db)
            return count_tokens(spool, model_name(str(named)))

    def run(self, name: str) -> Run:
        return Run(self, self._link, runs.find_run(self._link.db, name))

    def runs(self) -> list[Run]:
        return [Run(self, self._link, run) for run in runs.list_runs(self._link.db)]

    def usage(self, run: str | None = None, by: Grouping = "run") -> list[UsageRow]:
        check_names("grouping", by, Grouping)
        return read_usage(self._link.db, by, None if run is None else runs.find_run(self._link.db, run))

    def session(
        self,
        model: str | None = None,
        *,
        max_length: int | None = None,
        idle_timeout: Duration = "5m",
        seed: int | None = None,
        state: dict[str, Any] | None = None,
        **options: Any,
    ) -> Session:
        """A generation in several steps, or with `state` one that `Session.save` gave. `options` are its defaults."""
        from producer.intake.enqueue import model_of_workers

        if state is None:
            named = model_name(str(model or self._model or model_of_workers(self._link.db)))
            begun = SessionState.new(named, seed)
        else:
            begun = SessionState.load(state, model and model_name(str(model)))
        begun = replace(begun, max_length=max_length or begun.max_length, options=begun.options | options)
        return Session(self, self._link, begun, parse_duration(idle_timeout) or sys.float_info.max)


def _order(rows: "Rows | Order", keywords: dict[str, Any]) -> "Order":
    from producer.intake.order import Order, make_order

    if isinstance(rows, Order):
        return rows
    own = inspect.signature(Client.enqueue).parameters
    options = {name: value for name, value in keywords.items() if name not in own}
    return make_order(rows, options, **{name: value for name, value in keywords.items() if name in own})
