"""The instructions for matrix products that this processor has."""

import ctypes
import platform
from functools import cache

from engine.kernels.cpu.numba_internals import cpu_has

HAS_AVX2 = cpu_has("avx2")
HAS_AVX512 = cpu_has("avx512bw")
HAS_VNNI = cpu_has("avx512vnni") if HAS_AVX512 else cpu_has("avxvnni")
"""Whether one instruction adds four products of bytes to each lane of the widest register."""
HAS_BFLOAT16_DOT = HAS_AVX512 and cpu_has("avx512bf16")
"""Whether one instruction adds two products of bfloat16s to each lane."""
HAS_FAST_BFLOAT16_DOT = HAS_BFLOAT16_DOT and cpu_has("sse4a")
"""Whether that instruction beats two multiply-adds in float32. It does on AMD's processors, which alone have SSE4a.
On Intel's Emerald Rapids it takes as long as three."""

# These are the numbers of Linux on x86-64.
_SYS_ARCH_PRCTL = 158
_ARCH_REQ_XCOMP_PERM = 0x1023
_XFEATURE_XTILEDATA = 18


@cache
def enable_amx() -> bool:
    """Ask Linux to let this process use AMX, Intel's matrix unit, and return whether it may."""
    has_amx = HAS_AVX512 and cpu_has("amx-bf16") and cpu_has("amx-int8")
    if not has_amx or platform.system() != "Linux":
        return False
    arguments = [ctypes.c_long(number) for number in (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA)]
    status: int = ctypes.CDLL(None).syscall(*arguments)
    return status == 0
