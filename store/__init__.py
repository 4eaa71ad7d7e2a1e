"""The Zarr store: its layouts, writer, readers and verification."""
