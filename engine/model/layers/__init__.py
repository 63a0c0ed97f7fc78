"""What is swapped into, or wrapped around, a transformers model."""
