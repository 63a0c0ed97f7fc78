"""What turns a job into tokens: the `Backend` interface, starting Tokenmill's own engine, and supervising it."""
