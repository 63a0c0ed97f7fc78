"""Everything that rests on numba's private parts. tests/engine/kernels/test_internals.py guards it.

The other kernels use only `numba`, `numba.extending` and llvmlite's IR builder, which are documented.
This module assumes that:

- `numba.core.codegen.get_host_cpu_features()` lists the features that numba compiles for, as in "+avx2,-avx512f",
  unless `numba.config.CPU_FEATURES` overrides them.
- `njit` has the option `_nrt=False`, which compiles a function without reference counting.
- `context.make_array(type)(context, builder, array).data` is the pointer to an array's first item.
- `numba.core.cgutils.get_or_insert_function` declares a function once in an LLVM module.
- numba names a function's machine code after the function's `__qualname__`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import config
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

WITHOUT_REFERENCE_COUNTING = {"_nrt": False}
"""Options of `njit` for a function that allocates no array."""


def cpu_has(feature: str) -> bool:
    """Say whether numba compiles for a processor with this feature, by LLVM's name for it, such as "avx2"."""
    features = config.CPU_FEATURES
    if features is None:
        features = get_host_cpu_features()
    return f"+{feature}" in features.split(",")


def extend_symbol_name(function: Callable[..., Any], suffix: str) -> None:
    """Give a closure's machine code a name of its own, apart from the other closures of the same definition."""
    function.__qualname__ += suffix


def emit_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, pointee: Any) -> Any:
    """Emit a pointer to the LLVM type `pointee`, `offset` items into the array's memory. Nothing checks the bounds."""
    first_item = context.make_array(array_type)(context, builder, array).data
    item = builder.gep(first_item, [offset])
    return builder.bitcast(item, pointee.as_pointer())


def emit_llvm_call(builder: Any, name: str, result_type: Any, args: Sequence[Any], fastmath: Sequence[str] = ()) -> Any:
    """Emit a call of the LLVM intrinsic `llvm.<name>`."""
    function_type = ir.FunctionType(result_type, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}")
    return builder.call(function, args, fastmath=fastmath)
