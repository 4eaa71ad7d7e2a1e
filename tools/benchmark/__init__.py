"""Named benchmark cases over one runner."""
