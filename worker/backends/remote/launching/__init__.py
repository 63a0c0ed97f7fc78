"""Starts the command of a server on loopback, watches it and stops it."""
