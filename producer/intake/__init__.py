"""Intake turns rows into a stored run: `source` reads them, `spool` checks them, and `enqueue` stores them."""
