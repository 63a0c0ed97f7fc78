"""The commands of `producer`: flags in, a call of `Client`, words out."""
