"""The queue: Redis as Celery's broker, and the tickets that it carries to each model's workers."""
