"""Pipeline parallelism: the model's layers are split into stages, and each stage runs in a process of its own."""
