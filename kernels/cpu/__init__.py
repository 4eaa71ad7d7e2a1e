"""The CPU backend: Numba kernels, compiled once per machine."""
