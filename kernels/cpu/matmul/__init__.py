"""Matmul kernels, and the inner loops that are generated for each encoding."""
