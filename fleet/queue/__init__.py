"""Redis as Celery's broker: connections, and the queue of tickets for each model."""
