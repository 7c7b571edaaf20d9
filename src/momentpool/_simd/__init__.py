"""A toolkit for CPU kernels: SIMD vectors, raw memory access, compilation and threads. It is independent of pooling.

LLVM's auto-vectorizer does not handle strided and masked loops, so kernels use explicit vectors. A kernel is a Python
function that runs once, at compile time, and emits LLVM IR. Python's own `for` and `if` specialize the kernel, and the
functions of `control_flow` become machine code.
"""
