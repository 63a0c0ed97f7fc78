"""What producers and workers share: the job format, the store, the queue, the streams and the servers."""
