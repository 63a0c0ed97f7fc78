"""The other engines in the comparison. These modules run in each peer's own environment, without Tokenmill."""
