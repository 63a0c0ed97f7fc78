"""The store: Postgres, which holds the truth about every run, job and worker.

All SQL is in this package, and every time is read from the database's clock. Start with `schema.py` for the tables,
and then follow a job: `intake.py` stores it, `tickets.py` queues it, `leases.py` gives it to a worker, `results.py`
stores its result, and `records.py` reads it back.
"""
