"""From an engine's settings to a checked runner: reading weights, choosing a path and sizing the KV cache."""
