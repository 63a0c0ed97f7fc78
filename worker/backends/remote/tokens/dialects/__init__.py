"""How each server is asked for token ids. Each file follows its server's source, and names the version."""
