"""Moves weights from disk to RAM in time: the reader, caches, prefetcher and selectors."""
