"""What the commands `producer`, `worker` and `fleet` share: flags, output and exit statuses."""
