"""What producers and workers share, and the `fleet` command.

`protocol/` has the stored form of jobs and results, `store/` all SQL, `queue/` the Celery queue, `streams/` the live
text, and `local/` the servers and workers that Tokenmill starts on this machine.
"""
