"""Selectors decide which bundles are demanded, which are prefetched, and which stay cached."""
