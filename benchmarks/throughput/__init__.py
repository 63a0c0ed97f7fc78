"""The CPU throughput benchmark, which compares the fleet with the bare engine and with other libraries."""
