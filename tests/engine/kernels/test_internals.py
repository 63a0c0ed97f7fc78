"""Guards what the kernels assume about the private parts of numba and torch."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from numba import config, njit

import engine.kernels
from engine.kernels.cpu.numba_internals import WITHOUT_REFERENCE_COUNTING, cpu_has, extend_symbol_name
from engine.kernels.cpu.simd import LANES, fma, load, store
from engine.kernels.gpu.torch_internals import fp8_linear


def test_only_the_guarded_modules_use_private_parts():
    private = re.compile(r"numba\.(core|np|cpython)\b|\b(torch|triton|tl|numba)\._|\b_nrt\b|\bmake_array\b")
    sources = Path(engine.kernels.__file__).parent.rglob("*.py")
    users = {path.name for path in sources if private.search(path.read_text())}
    assert users == {"numba_internals.py", "torch_internals.py"}


def test_the_processors_features_can_be_overridden(monkeypatch):
    assert not cpu_has("no-such-feature")
    monkeypatch.setattr(config, "CPU_FEATURES", "+avx2,-avx512bw")
    assert cpu_has("avx2")
    assert not cpu_has("avx512bw")


def test_a_function_compiles_without_reference_counting_under_its_extended_name():
    def first(array):
        return array[0]

    extend_symbol_name(first, "_extended")
    compiled = njit(**WITHOUT_REFERENCE_COUNTING)(first)
    assert compiled(np.ones(1)) == 1
    (llvm,) = compiled.inspect_llvm().values()
    assert "first_extended" in llvm
    assert not compiled.overloads[compiled.signatures[0]].target_context.enable_nrt


def test_an_intrinsic_reaches_an_arrays_memory_and_calls_llvm():
    @njit
    def square_and_add(source, target):
        vector = load(source, 3)
        store(target, 0, fma(vector, vector, vector))

    source = np.arange(3 + LANES, dtype=np.float32)
    target = np.empty(LANES, np.float32)
    square_and_add(source, target)
    assert (target == source[3:] ** 2 + source[3:]).all()


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, benchmarks.gpu.check compares fp8 products there")
def test_an_fp8_product_takes_a_scale_for_each_row_and_each_output():
    x = torch.ones(2, 16).to(torch.float8_e4m3fn)
    weight = torch.ones(16, 16).to(torch.float8_e4m3fn)
    x_scales = torch.tensor([[1.0], [2.0]])
    weight_scales = torch.arange(16.0)[:, None]
    found = fp8_linear(x, x_scales, weight, weight_scales, None, torch.float32)
    assert torch.equal(found, 16 * x_scales * weight_scales.T)
