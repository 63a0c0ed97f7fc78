"""Turns hidden states into tokens: the sampler and the logits processors."""
