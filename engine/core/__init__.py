"""The step loop, the scheduler and the KV cache manager: plain Python over token ids, without tensors."""
