"""From a stored run to files."""
