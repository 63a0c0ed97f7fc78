"""Sends requests to a server: as many at once as it can use, and again when it fails."""
