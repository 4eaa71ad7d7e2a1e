"""Attention to all earlier tokens, or to a window of them."""

from flashstream.architecture import Attention
from flashstream.decoder.batch import Batch
from flashstream.decoder.biases import PageAngles
from flashstream.decoder.executor import Executor
from flashstream.decoder.mixers.base import MixerBlock
from flashstream.kernels.ops import AttentionParams
from flashstream.planning.workspace import QUERY_SCALES
from flashstream.store.buffers import Tensor

_HEAD_NORMS = "query_norm", "key_norm", "value_norm"


class AttentionMixer(MixerBlock):
    def __init__(self, executor: Executor, layer: int, spec: Attention) -> None:
        super().__init__(executor, layer, spec)
        self._spec, vectors, kv_bits = spec, self._vectors, executor.plan.options.kv_bits
        kv_layer = layer if spec.kv_layer is None else spec.kv_layer
        location = executor.plan.kv_layout.locate_page_part(kv_layer, "kv", executor.is_draft)
        # A norm mixes a key's bias with the rest, and a sink takes weight from the values' bias.
        bias = vectors.get("qkv_bias") if kv_bits == 8 else None
        removes_key_bias, angles = bool(bias) and "key_norm" not in vectors, None
        if removes_key_bias and spec.rope:
            angles = PageAngles(executor.rotary_embeddings[spec.rope])
            angles = executor.page_angles.setdefault(spec.rope, angles)
        norms = {name: vectors[name] for name in _HEAD_NORMS if name in vectors}
        self._fuses_norms = not (executor.model.query_scaling or spec.indexer or bias) and all(
            norm.layout.vector_length == spec.head_dim for norm in norms.values()
        )
        self._params = AttentionParams(
            *(spec.head_count, spec.kv_head_count, spec.head_dim, spec.scale, *location, kv_bits),
            rotary_dim=spec.rope.rotary_dim if spec.rope else 0,
            window=spec.window,
            writes_kv=spec.kv_layer is None,
            sinks=vectors.get("sinks"),
            qkv_bias=bias,
            removes_key_bias=removes_key_bias,
            removes_value_bias=bool(bias) and "sinks" not in vectors,
            bias_angles=angles.address if angles else 0,
            bias_frequencies=angles.frequencies_address if angles else 0,
            norm_epsilon=executor.model.norm.epsilon,
            **(norms if self._fuses_norms else {}),
        )

    def _attend(self, batch: Batch, qkv: Tensor, y: Tensor) -> None:
        angles = batch.workspace.angles[self._spec.rope] if self._spec.rope else 0
        for span in batch.span_slots:
            self._ops.attend(self._params, qkv, angles, span, y)

    def _mix_tokens(self, batch: Batch, qkv: Tensor, y: Tensor) -> None:
        spec, ops = self._spec, self._ops
        queries, keys, values, gates = qkv.split_columns(y.width, *[spec.kv_size] * 2, y.width)
        if spec.values_from_keys:
            ops.copy(values, keys)
        if not self._fuses_norms:
            self._norm_heads("query_norm", queries)
            self._norm_heads("key_norm", keys)
            self._norm_heads("value_norm", values)
        if scales := batch.workspace.carried.get(QUERY_SCALES):
            ops.gate(queries, scales, "plain")
        self._attend(batch, qkv, y)
        if spec.gated:
            ops.gate(y, gates, "sigmoid")
