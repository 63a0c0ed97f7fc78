"""The Celery worker, which joins the fleet to an engine."""
