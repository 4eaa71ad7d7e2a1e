"""The kernels through which tokens interact: attention and recurrences."""
