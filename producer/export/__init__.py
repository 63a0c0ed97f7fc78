"""Exports a stored run to files: `plan` says what is wanted, and `writing` carries it out."""
