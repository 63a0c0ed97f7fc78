"""From a file to a stored run."""
