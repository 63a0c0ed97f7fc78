"""Token deltas on Redis pub/sub. docs/streams.md has the protocol."""
