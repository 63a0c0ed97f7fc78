"""The tables. Users' rows, ids and outputs are serialised JSON in text columns: see `fleet.protocol.json_text`."""

from sqlalchemy import (
    ARRAY,
    BigInteger,
    Boolean,
    Column,
    Date,
    DateTime,
    Float,
    ForeignKey,
    Identity,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    func,
    text,
)

metadata = MetaData()

Table(
    "runs",
    metadata,
    Column("id", BigInteger, Identity(), primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("work", Text, nullable=False, index=True),  # a digest of what was asked for
    Column("model", Text, nullable=False),
    Column("options", Text, nullable=False),  # the defaults given at enqueue
    Column("seed", BigInteger, nullable=False),
    Column("timeout_s", Float),
    Column("total", Integer, nullable=False),
    Column("state", Text, nullable=False, server_default="active"),  # see `RunState`
    Column("priority", Integer, nullable=False),  # a place in `PRIORITIES`
    Column("deadline_at", DateTime(timezone=True)),
    Column("watch_failures", Boolean, nullable=False, server_default="true"),
    Column("created_at", DateTime(timezone=True), nullable=False, server_default=func.now()),
    Column("finished_at", DateTime(timezone=True)),
    Column("round", Integer, nullable=False, server_default="0"),  # rises with each retry
    Column("retry_options", Text),  # of the last retry
    Column("session", Text),  # open or closed; null for a run of a file
)

# The tables with a row per job have no foreign key, which would cost a trigger for every row.
Table(
    "jobs",
    metadata,
    Column("run_id", BigInteger, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("line", Integer, nullable=False),
    Column("custom_id", Text(collation="C"), nullable=False),
    Column("seed", BigInteger, nullable=False),
    Column("input", Text, nullable=False),
    Column("request", Text),  # null for a row that was skipped as invalid
    Column("round", Integer, nullable=False, server_default="0"),  # the one that its seed and request are for
    Index("ix_jobs_custom_id", "run_id", "custom_id"),
)

Table(
    "results",
    metadata,
    Column("run_id", BigInteger, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("round", Integer, primary_key=True, server_default="0"),
    Column("status", Text, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False),
    Column("completion_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("worker", Text, nullable=False),
    Column("created_at", DateTime(timezone=True), nullable=False, server_default=func.now()),
)

Table(
    "snapshots",
    metadata,
    Column("run_id", BigInteger, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("snapshot", Text, nullable=False),
    Column("partial", Text, nullable=False),  # the outcome if the job never goes on
)

# Sums of `results`, changed in the same statement. Each worker has its own rows, so none waits for another.
Table(
    "usage",
    metadata,
    Column("run_id", ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    Column("worker", Text, primary_key=True),
    Column("day", Date, primary_key=True),
    Column("status", Text, primary_key=True),
    Column("jobs", BigInteger, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False),
    Column("completion_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("replaced", BigInteger, nullable=False, server_default="0"),  # jobs that a retry took out of this status
)

# How the choices and jobs that a run shows have ended. A retry takes away with a negative count.
Table(
    "tallies",
    metadata,
    Column("run_id", ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    Column("worker", Text, primary_key=True),
    Column("kind", Text, primary_key=True),  # finish_reason or error
    Column("label", Text, primary_key=True),
    Column("count", BigInteger, nullable=False),
    Column("example", Text),  # an error's message
)

# A worker's time on a run, and what it generated with.
Table(
    "stints",
    metadata,
    Column("run_id", ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    Column("worker", Text, primary_key=True),
    Column("day", Date, primary_key=True),
    Column("setup", Text, primary_key=True),  # revision, dtype, template and the model's defaults
    Column("seconds", Float, nullable=False),
    Column("has_results", Boolean, nullable=False),
)

# Every job without a result is in exactly one chunk. A chunk is deleted with its last job.
Table(
    "chunks",
    metadata,
    Column("id", BigInteger, Identity(), primary_key=True),
    Column("run_id", ForeignKey("runs.id", ondelete="CASCADE"), nullable=False),
    Column("numbers", ARRAY(Integer), nullable=False),
    Column("state", Text, nullable=False, server_default="pending"),  # pending, queued or leased
    Column("epoch", Integer, nullable=False, server_default="0"),  # rises with each ticket
    Column("attempt", Integer, nullable=False, server_default="0"),  # rises with each claim
    Column("worker", Text),
    Column("expires_at", DateTime(timezone=True)),  # of the ticket or the lease
    Column("open_tokens", BigInteger, nullable=False, server_default="0"),  # generated, not yet in a result
    Column("crashes", Integer, nullable=False, server_default="0"),  # of engines that held it
    Column("cancelled", ARRAY(Integer), nullable=False, server_default="{}"),  # jobs that its owner must end
    Column("recovered", Boolean, nullable=False, server_default="false"),  # from a dead worker
    Column("round", Integer, nullable=False, server_default="0"),
    Column("prefers", Text),  # the worker with a session's cache
    Column("created_at", DateTime(timezone=True), nullable=False, server_default=func.now()),
    Index("ix_chunks_recovered", "run_id", postgresql_where=text("recovered")),
    Index("ix_chunks_state", "run_id", "state", "id"),
)

Table(
    "workers",
    metadata,
    Column("name", Text, primary_key=True),
    Column("model", Text, nullable=False),
    Column("pid", Integer, nullable=False),
    Column("device", Text),
    Column("ready", Boolean, nullable=False),
    Column("hungry", Boolean, nullable=False),
    Column("seen_at", DateTime(timezone=True), nullable=False),
    Column("figures", Text, nullable=False, server_default="{}"),  # the other fields of `Worker`
)

# Other weights for a model. The first worker to load them sets the revision. If all fail, one sets the refusal.
Table(
    "reloads",
    metadata,
    Column("model", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("weights", Text, nullable=False),
    Column("revision", Text),
    Column("refusal", Text),
)
