"""The FFN activations, by the names that stores and kernels use."""

from typing import NamedTuple

# gpt-oss: a SiLU with this slope of the clamped gate, times (clamped up + 1).
CLAMPED_GLU, CLAMPED_GLU_LIMIT, CLAMPED_GLU_SLOPE = "clamped_glu", 7.0, 1.702
LIMITED_SILU = "limited_silu"  # DeepSeek V4's: SiLU, with gate and up clamped to a limit first
FATRELU = "fatrelu"  # a ReLU that passes only gates from a threshold on (arXiv 2402.13516)
DRELU = "drelu"  # a ReLU on the gate, and another on up (arXiv 2406.05955)


class Activation(NamedTuple):
    name: str
    bound: float = 0.0  # the limit or the threshold, for those that have one
