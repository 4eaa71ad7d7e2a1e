"""Record a run's routes, predictions and kernel times, and replay them on a modelled machine."""
