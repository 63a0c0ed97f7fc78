"""What producers and workers exchange: jobs and results, and the JSON in which they are stored."""
