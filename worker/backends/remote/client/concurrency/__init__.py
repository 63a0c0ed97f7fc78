"""Finds how many requests a server can use at once. Nothing here reads a clock or does I/O. Start at `controller`."""
