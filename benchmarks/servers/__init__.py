"""Real servers as people run them in production, on loopback: replicas that get promoted, and a connection pooler.

Each class is a context manager that starts its processes in a temporary folder, and ends them on exit.
"""
