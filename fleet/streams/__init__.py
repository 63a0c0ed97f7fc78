"""Streams generated text over Redis pub/sub. The manual's page on streams describes the protocol."""
