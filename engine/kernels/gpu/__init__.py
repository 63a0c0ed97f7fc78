"""Triton kernels. They also run on CPU tensors under TRITON_INTERPRET=1, though not in bfloat16."""
