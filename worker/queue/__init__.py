"""The worker's side of Celery: taking tickets, and keeping the model's queue supplied."""
