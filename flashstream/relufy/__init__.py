"""Turning a SwiGLU checkpoint into one with ReLU gates, a layer at a time."""
