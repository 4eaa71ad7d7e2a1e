"""Compute backends. Each implements `Device` and `Ops`, and does no I/O on weights."""
