"""Mixers with a fixed-size recurrent state instead of a KV cache."""

from dataclasses import dataclass

from flashstream.architecture.mixers import Mixer


@dataclass(frozen=True)
class Convolution:
    """A causal depthwise convolution over tokens."""

    channel_count: int
    kernel_size: int
    dilation: int = 1  # tokens from one tap to the next

    @property
    def state_floats(self) -> int:
        return (self.kernel_size - 1) * self.dilation * self.channel_count


@dataclass(frozen=True)
class DeltaNet(Mixer):
    """A Gated DeltaNet."""

    key_head_count: int
    value_head_count: int
    key_dim: int
    value_dim: int
    kernel_size: int  # of the convolution
    cycled: bool = False  # value head i uses key head i % key_head_count; else grouped
    gate_activation: str = "silu"  # on its output; or "sigmoid"

    @property
    def output_size(self) -> int:
        return self.value_head_count * self.value_dim

    @property
    def channel_count(self) -> int:
        """The convolved channels: queries, keys and values."""
        return 2 * self.key_head_count * self.key_dim + self.output_size

    @property
    def input_size(self) -> int:
        """The channels, then gates, b and a."""
        return self.channel_count + self.output_size + 2 * self.value_head_count

    @property
    def state_floats(self) -> int:
        """The convolution's latest inputs, and a matrix for each value head."""
        return (self.kernel_size - 1) * self.channel_count + self.key_dim * self.output_size


@dataclass(frozen=True)
class Mamba(Mixer):
    """Mamba-2 (arXiv 2405.21060)."""

    head_count: int
    head_dim: int
    state_size: int
    group_count: int  # groups of heads that share B and C
    kernel_size: int

    @property
    def output_size(self) -> int:
        return self.head_count * self.head_dim

    @property
    def convolution(self) -> Convolution:
        """The convolution over x, B and C."""
        channel_count = self.output_size + 2 * self.group_count * self.state_size
        return Convolution(channel_count, self.kernel_size)

    @property
    def input_size(self) -> int:
        """Gates, the convolution's channels, and a step for each head."""
        return self.output_size + self.convolution.channel_count + self.head_count

    @property
    def scratch_widths(self) -> dict[str, int]:
        return {"convolved": self.convolution.channel_count}

    @property
    def state_floats(self) -> int:
        """The convolution's latest inputs, and a matrix for each head."""
        return self.convolution.state_floats + self.output_size * self.state_size


@dataclass(frozen=True)
class ShortConvolution(Mixer):
    """LFM2's mixer: a convolution with a gate before it and another after it."""

    convolution: Convolution

    @property
    def output_size(self) -> int:
        return self.convolution.channel_count

    @property
    def input_size(self) -> int:
        """The first gates, the second, and the inputs."""
        return 3 * self.output_size

    @property
    def state_floats(self) -> int:
        return self.convolution.state_floats
