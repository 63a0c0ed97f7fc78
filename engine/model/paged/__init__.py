"""The paged runner, which runs packed tokens of many sequences over the paged KV cache."""
