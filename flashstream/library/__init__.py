"""The stores in the cache directory, which models' names stand for."""
