"""Turns an engine's settings into a checked model runner: reads the weights, chooses the runner, sizes the KV cache."""
