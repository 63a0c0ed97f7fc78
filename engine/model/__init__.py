"""Loads a transformers model, and runs the scheduler's steps on it: forward passes, the KV cache and sampling."""
