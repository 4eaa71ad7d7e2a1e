"""One pipeline from messages to reply deltas, below the Python API, the CLI and the server."""
