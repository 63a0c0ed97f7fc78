"""The fleet against the bare engine and its peers, on the CPU."""
