"""What turns a job into tokens: the `Backend` interface, Tokenmill's own engine, and their supervision."""
