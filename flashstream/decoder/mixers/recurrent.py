"""The mixers that keep a state: a Gated DeltaNet, Mamba-2, and a short convolution."""

from flashstream.architecture import Convolution, DeltaNet, Mamba, ShortConvolution
from flashstream.decoder.batch import Batch
from flashstream.decoder.executor import Executor
from flashstream.decoder.mixers.base import MixerBlock
from flashstream.kernels.ops import DeltaNetParams
from flashstream.kernels.optional_ops import ConvolutionParams, Handle, ScanParams
from flashstream.store.buffers import Tensor


def create_convolution_params(
    spec: Convolution, taps: Handle, bias: Handle, applies_silu: bool, state_offset: int
) -> ConvolutionParams:
    sizes = spec.channel_count, spec.kernel_size, spec.dilation
    return ConvolutionParams(*sizes, taps, bias, applies_silu, state_offset)


class DeltaNetMixer(MixerBlock):
    def __init__(self, executor: Executor, layer: int, spec: DeltaNet) -> None:
        super().__init__(executor, layer, spec)
        self._spec, offset = spec, executor.plan.kv_layout.get_state_offset(layer)
        heads = spec.key_head_count, spec.value_head_count, spec.key_dim, spec.value_dim
        weights = self._vectors["taps"], self._vectors["decay"], self._vectors["step_bias"]
        self._params = DeltaNetParams(*heads, spec.kernel_size, spec.cycled, *weights, offset)

    def _mix_tokens(self, batch: Batch, qkv: Tensor, y: Tensor) -> None:
        for span in batch.span_slots:
            self._ops.run_delta_net(self._params, qkv, span, y)
        self._norm_heads("value_norm", y)
        gates = qkv.slice_columns(self._spec.channel_count, y.width)
        self._ops.gate(y, gates, self._spec.gate_activation)


class MambaMixer(MixerBlock):
    def __init__(self, executor: Executor, layer: int, spec: Mamba) -> None:
        super().__init__(executor, layer, spec)
        vectors, offset = self._vectors, executor.plan.kv_layout.get_state_offset(layer)
        filters = vectors["taps"], vectors.get("taps_bias")
        self._convolution = create_convolution_params(spec.convolution, *filters, True, offset)
        sizes = spec.head_count, spec.head_dim, spec.state_size, spec.group_count
        weights = vectors["decay"], vectors["step_bias"], vectors["skip"]
        self._scan = ScanParams(*sizes, *weights, offset + 4 * spec.convolution.state_floats)

    def _mix_tokens(self, batch: Batch, qkv: Tensor, y: Tensor) -> None:
        ops, scan, convolved = self._ops, self._scan, self._get_scratch(batch)["convolved"]
        gates, channels, step_sizes = qkv.split_columns(y.width, convolved.width, scan.head_count)
        for span in batch.span_slots:
            ops.convolutions.convolve(self._convolution, channels, span, convolved)
            ops.convolutions.scan(scan, convolved, step_sizes, span, y)
        ops.gate(y, gates, "silu")
        epsilon = self._executor.model.norm.epsilon
        ops.norm(y, self._vectors["value_norm"], epsilon, False, y, y.width // scan.group_count)


class ShortConvolutionMixer(MixerBlock):
    def __init__(self, executor: Executor, layer: int, spec: ShortConvolution) -> None:
        super().__init__(executor, layer, spec)
        offset = executor.plan.kv_layout.get_state_offset(layer)
        filters = self._vectors["taps"], self._vectors.get("taps_bias")
        self._convolution = create_convolution_params(spec.convolution, *filters, False, offset)

    def _mix_tokens(self, batch: Batch, qkv: Tensor, y: Tensor) -> None:
        input_gates, output_gates, inputs = qkv.split_columns(*[y.width] * 3)
        self._ops.gate(inputs, input_gates, "plain")
        for span in batch.span_slots:
            self._ops.convolutions.convolve(self._convolution, inputs, span, y)
        self._ops.gate(y, output_gates, "plain")
