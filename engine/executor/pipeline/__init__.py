"""One model as several processes, each with a run of its layers."""
