"""The decoder: its layers, its batches and graphs, and its KV cache."""
