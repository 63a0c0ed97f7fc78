"""The operations that a device can speed up: attention, matrix products, norms and sampling.

`reference.Kernels` is their interface, and implements them in plain torch. `cpu` and `gpu` hold the tuned kernels,
which are tested against it.
"""
