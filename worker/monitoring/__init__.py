"""What a worker tells its operator: its log, its Prometheus metrics and its health."""
