"""The worker's side of Celery: taking tickets from Redis, and publishing more.

A ticket is a Celery task that names one chunk of jobs. The jobs themselves stay in Postgres.
"""
