"""The modules that are swapped into a transformers model, or wrapped around it, for the paged runner."""
