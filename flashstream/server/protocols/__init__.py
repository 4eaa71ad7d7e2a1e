"""The wire formats. Each converts its request to a chat request, and deltas to its response."""
