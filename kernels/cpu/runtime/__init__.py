"""Loading compiled kernels, and running their launches on a thread pool."""
