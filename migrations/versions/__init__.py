"""One file a version. Versions are numbered, so that they sort."""
