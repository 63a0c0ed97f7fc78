"""The chunks of jobs that this worker has leased: running them, renewing the leases and storing the results."""
