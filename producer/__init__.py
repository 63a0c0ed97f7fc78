"""Files in, datasets out. Nothing here imports torch."""
