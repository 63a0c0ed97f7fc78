"""The options that act on logits. Each is a piece, which sees only the rows of the jobs that use it."""
