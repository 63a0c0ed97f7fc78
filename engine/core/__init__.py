"""The step loop and its scheduler: plain Python over token ids, without tensors."""
