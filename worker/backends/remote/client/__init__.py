"""Sends requests to a server: as many at once as it can use, and again when it fails.

Start at `server_client`. Its `sender` tries each call until it is complete. A try waits at the `gate`, which follows
the caps and the `concurrency` controller, and then travels through `transport`.
"""
