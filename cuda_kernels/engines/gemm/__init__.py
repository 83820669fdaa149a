"""The GEMM engine: a kernel for each regime, around one epilogue."""
