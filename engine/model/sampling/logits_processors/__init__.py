"""The logits processors, which implement the options that change or read logits. Each sees only its own jobs' rows."""
