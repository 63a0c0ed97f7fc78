"""Executors, which run the scheduler's steps on one device or on several."""
