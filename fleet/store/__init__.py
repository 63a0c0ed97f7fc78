"""Postgres, which holds the truth. All SQL is here, and every time is read from its clock."""
