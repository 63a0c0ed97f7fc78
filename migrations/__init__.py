"""Alembic migrations of the store. `fleet migrate` applies them."""
