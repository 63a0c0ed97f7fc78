"""The Celery worker: it leases chunks of jobs from the fleet, runs them on an engine and stores their results.

Start reading at `service.py`, which builds the parts and starts their threads.
"""
