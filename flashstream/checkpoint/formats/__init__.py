"""Readers of checkpoint file formats, and the lazy tensors that they return."""
