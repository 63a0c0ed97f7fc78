"""From hidden states to tokens: the sampler and the logits processors."""
