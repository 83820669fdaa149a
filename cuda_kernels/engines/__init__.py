"""Kernel skeletons with their planners: rows, GEMM and attention."""
