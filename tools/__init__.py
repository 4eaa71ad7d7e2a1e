"""Benchmarks and model makers. Run them from the clone's root, as `python -m tools.NAME`."""

import sys
from pathlib import Path

CLONE = Path(__file__).resolve().parents[1]

# `python -m` puts the clone on the path, where transformers would take our `kernels` directory for
# Hugging Face's package of that name.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != CLONE]
