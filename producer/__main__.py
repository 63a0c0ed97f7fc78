"""Runs the `producer` command as `python -m producer`."""

from producer.cli import main

main()
