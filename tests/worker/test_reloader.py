"""A worker's part in a reload, with an engine that only names its weights."""

from types import SimpleNamespace

import pytest

from engine import EngineError, ModelError
from fleet.errors import InputError
from fleet.store.reloads import add_reload, read_reload
from fleet.store.workers import Worker, beat
from worker.reloader import Reloader


class Member:
    """A worker, its engine and its lease manager in one. `sees` maps each path to its revision, or to an error."""

    failure, draining, is_open = None, False, False

    def __init__(self, db, name, **sees):
        self.db, self.name, self.sees = db, name, {None: "own", "m": "own"} | sees
        self.weights = Reloader(db, "m", self.load)
        self.weights.start_backend()
        self.tick()

    def load(self, path):
        try:
            self.reload(path)
        except ModelError as error:
            raise InputError(str(error)) from error
        return self

    def reload(self, path):
        if isinstance(found := self.sees.get(path, ModelError("not here")), Exception):
            raise found
        self.info = SimpleNamespace(revision=found)

    def reopen(self):
        self.is_open = True

    def wind_down(self):
        self.is_open = False

    def close(self):
        pass

    def tick(self):
        self.weights.tick(self, self)
        state = "unfit" if self.weights.trouble else "ready"
        beat(self.db, Worker(self.name, "m", 1, state=state, tried=self.weights.tried))


@pytest.fixture
def db(fleet, idle):
    idle.sql("TRUNCATE reloads")
    return fleet.db


def settle(*members):
    for member in members * 4:
        member.tick()
    return [member.info.revision if member.is_open else None for member in members]


def test_a_worker_that_lacks_the_weights_or_has_others_stands_aside(db):
    members = Member(db, "blind"), Member(db, "good", new="r1"), Member(db, "stale", new="r0")
    add_reload(db, "m", "new")
    assert settle(*members) == [None, "r1", None]
    assert settle(Member(db, "late", new="r1")) == ["r1"]
    members[1].sees["new"] = "overwritten"
    with pytest.raises(InputError, match="holds revision overwritten here, not r1"):
        members[1].weights.start_backend()


def test_weights_that_fail_or_crash_everywhere_are_refused(db):
    first = Member(db, "first", new=EngineError("killed"))
    number = add_reload(db, "m", "new").number
    assert settle(first, Member(db, "late")) == ["own", "own"]
    assert read_reload(db, "m", number).refusal
