"""Trace NumPy functions, and make row kernels, GEMM epilogues and score functions of them."""
