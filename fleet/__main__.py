"""Runs the `fleet` command as `python -m fleet`."""

from fleet.cli import main

main()
