"""Which weights a model's workers are to serve."""

from dataclasses import dataclass

from fleet.store.database import Database, lock

_COLUMNS = "number, weights, revision, refusal"
_ADD = f"""
    INSERT INTO reloads (model, number, weights)
    SELECT %(model)s, coalesce(max(number), 0) + 1, %(weights)s FROM reloads WHERE model = %(model)s
    RETURNING {_COLUMNS}
"""
_WANTED = f"""
    SELECT {_COLUMNS} FROM reloads
    WHERE model = %(model)s AND refusal IS NULL AND (revision IS NOT NULL OR %(on_trial)s)
    ORDER BY number DESC LIMIT 1
"""
_ONE = f"SELECT {_COLUMNS} FROM reloads WHERE model = %(model)s AND number = %(number)s"
_JUDGE = """
    UPDATE reloads SET revision = %(revision)s, refusal = %(refusal)s
    WHERE model = %(model)s AND number = %(number)s AND revision IS NULL AND refusal IS NULL
"""


@dataclass(frozen=True, slots=True)
class Reload:
    """Number 0 is the model's own weights. Another is on trial until it has a revision or a refusal."""

    number: int = 0
    weights: str | None = None
    revision: str | None = None
    refusal: str | None = None

    @property
    def on_trial(self) -> bool:
        return self.number > 0 and not (self.revision or self.refusal)


def add_reload(db: Database, model: str, weights: str) -> Reload:
    with db.transaction() as connection:
        lock(connection, f"reload:{model}")
        return Reload(*connection.exec_driver_sql(_ADD, {"model": model, "weights": weights}).one())


def wanted_reload(db: Database, model: str, on_trial: bool = True) -> Reload:
    """The latest that is not refused, or without `on_trial` the latest that a worker has loaded."""
    rows = db.rows(_WANTED, model=model, on_trial=on_trial)
    return Reload(*rows[0]) if rows else Reload()


def read_reload(db: Database, model: str, number: int) -> Reload:
    return Reload(*db.rows(_ONE, model=model, number=number)[0])


def judge(db: Database, model: str, number: int, revision: str | None = None, refusal: str | None = None) -> Reload:
    """The first verdict stands, and is returned."""
    db.rows(_JUDGE, model=model, number=number, revision=revision, refusal=refusal)
    return read_reload(db, model, number)
