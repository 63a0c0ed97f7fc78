"""What a worker tells its operator: logs, metrics and health."""
