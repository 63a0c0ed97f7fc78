"""The processes that Tokenmill runs on this machine: Postgres, Redis, Flower and workers."""
