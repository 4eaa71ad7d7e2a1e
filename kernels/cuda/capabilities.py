"""What the GPU backend can run. The planner reads this without importing the backend."""

from flashstream.store.descriptors import Packing
from flashstream.store.encodings import ENCODINGS
from flashstream.systems.hardware import Capabilities, OptionalOperation
from flashstream.utils.activations import CLAMPED_GLU, DRELU, FATRELU, LIMITED_SILU

# The packings that unpacking.py reads.
_PACKINGS = {Packing.FLOAT, Packing.BFLOAT, Packing.BLOCKS}

CAPABILITIES = Capabilities(
    encodings=frozenset(name for name, spec in ENCODINGS.items() if spec.packing in _PACKINGS),
    operations=frozenset(OptionalOperation),
    activations=frozenset(
        {"silu", "gelu_tanh", "relu", "relu2", CLAMPED_GLU, FATRELU, DRELU, LIMITED_SILU}
    ),
    kv_bits=frozenset({8, 16}),
    supports_mixed_gate_up=True,
)
