"""Compiles the launches that real shapes make, for a card that is not here. It needs the interpreter off."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine.kernels.gpu import kernels as gpu
from engine.kernels.inputs import AttentionSpec, Rotary
from engine.model.cache import KvCache, PagedPass
from engine.model.inputs import InputBuffer
from tests.engine.kernels.checks import sampling_batch


class AbsentCard:
    """As much of a driver as Triton's own launcher needs to bind arguments and compile."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def compile_launch(kernel, grid, *arguments, **constants):
    compiled = kernel.warmup(*arguments, grid=grid, **constants)
    assert compiled.asm["cubin"]
    print(kernel.__name__, compiled.metadata.shared, "wgmma" in compiled.asm["ptx"])


def zeros(*size):
    return torch.zeros(size, dtype=torch.bfloat16)


triton.runtime.driver.set_active(AbsentCard())
gpu.launch = compile_launch
kernels = gpu.TritonKernels(processors=132)
buffer = InputBuffer(1024, 8, 1024, True, torch.device("cpu"))
for size, heads, width, spec, rotates in [
    (8, 32, 64, AttentionSpec(0.1, 128, None, zeros(32)), False),
    (1024, 32, 128, AttentionSpec(0.1), True),
    (1024, 16, 256, AttentionSpec(0.1, 4096, 50.0), True),
]:
    rotary = Rotary(zeros(size, width), zeros(size, width)) if rotates else None
    inputs = zeros(size, heads + 16, width).split([heads, 8, 8], 1)
    PagedPass(KvCache(kernels, 1), buffer.views(size).batch).attend(*inputs, spec, rotary)
kernels.rms_norm(zeros(8, 4096), zeros(4096), 1e-5, zeros(8, 4096))
kernels.rms_norm(zeros(8, 128), zeros(128), 1e-5)
kernels.gated_silu(zeros(8, 2 * 14336))
kernels.sample(zeros(2, 128256), sampling_batch(torch.arange(2), 1.0, 20, 0.9))
if int(sys.argv[1]) >= 89:
    gpu.TritonKernels(132, quantize=True).projection(zeros(16, 14336), None)
