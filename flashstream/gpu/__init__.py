"""Selection of the GPU or the CPU, and preparation of the GPU's kernels."""
