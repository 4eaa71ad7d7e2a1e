"""The GPU backend: Triton kernels, fed from RAM where VRAM is short."""
