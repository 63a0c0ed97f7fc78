"""A transformers model, run over packed tokens and a paged cache."""
