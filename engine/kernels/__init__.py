"""The operations that a device can speed up. `reference.Kernels` is their interface and their oracle."""
