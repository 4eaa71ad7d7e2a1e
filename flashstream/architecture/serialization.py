"""Serialise an architecture for a store's manifest.

The flat form has one set of fields, and overrides for the layers that differ. An architecture that
it cannot describe is stored as a tree under `parts`. Every key here is part of the disk format.
"""

from typing import Any

from flashstream.architecture.layers import DenseFfn, Layer, RoutedFfn, Router
from flashstream.architecture.mixers import Attention, Mixer, Rope
from flashstream.architecture.model import Architecture, Embedding, Norm
from flashstream.architecture.recurrent_mixers import DeltaNet
from flashstream.architecture.tree_format import deserialize_tree, serialize_tree

Fields = dict[str, Any]
FULL_ATTENTION, SLIDING_ATTENTION = "full_attention", "sliding_attention"
LINEAR_ATTENTION = "linear_attention"
OVERRIDES_KEY, PARTS_KEY = "layer_overrides", "parts"

# The fields that format 1 lacks.
_DEFAULTS: Fields = {
    "layer_kinds": [],
    "window": 0,
    "sliding_rope": {},
    "rotated": 0,
    "attention_gate": False,
    "recurrence": [],
    "softmax_among_all": False,
    "shared_neurons": 0,
}


def _deserialize_mixer(fields: Fields, layer_type: str) -> Attention | DeltaNet:
    if layer_type == LINEAR_ATTENTION:
        key_head_count, value_head_count, key_dim, value_dim, *rest = fields["recurrence"]
        return DeltaNet(
            key_head_count=key_head_count,
            value_head_count=value_head_count,
            key_dim=key_dim,
            value_dim=value_dim,
            kernel_size=rest[0],
            cycled=any(rest[1:]),
        )
    rope = (layer_type == SLIDING_ATTENTION and fields["sliding_rope"]) or fields["rope"]
    return Attention(
        head_count=fields["heads"],
        kv_head_count=fields["kv_heads"],
        head_dim=fields["head_size"],
        scale=fields["attention_scale"],
        rope=Rope(fields["rotated"] or fields["head_size"], rope) if rope else None,
        window=fields["window"] if layer_type == SLIDING_ATTENTION else 0,
        gated=fields["attention_gate"],
    )


def _serialize_mixer(mixer: Mixer | None) -> Fields:
    if isinstance(mixer, DeltaNet):
        sizes = [mixer.key_head_count, mixer.value_head_count, mixer.key_dim, mixer.value_dim]
        return {"recurrence": [*sizes, mixer.kernel_size, int(mixer.cycled)]}
    assert isinstance(mixer, Attention)
    rope = dict(mixer.rope.parameters) if mixer.rope else {}
    return {
        "heads": mixer.head_count,
        "kv_heads": mixer.kv_head_count,
        "head_size": mixer.head_dim,
        "attention_scale": mixer.scale,
        "rotated": mixer.rope.rotary_dim if mixer.rope else 0,
        "attention_gate": mixer.gated,
        **({"window": mixer.window, "sliding_rope": rope} if mixer.window else {"rope": rope}),
    }


def _get_layer_type(mixer: Mixer | None) -> str:
    if not isinstance(mixer, Attention):
        return LINEAR_ATTENTION
    return SLIDING_ATTENTION if mixer.window else FULL_ATTENTION


def _deserialize_ffn(fields: Fields) -> DenseFfn | RoutedFfn:
    ffn = DenseFfn(fields["neurons"], fields["activation"], fields["gated"])
    shared = DenseFfn(fields["shared_neurons"], fields["activation"], fields["gated"])
    if not fields["experts"]:
        return ffn
    router = Router(fields["experts"], fields["experts_per_token"], fields["softmax_among_all"])
    return RoutedFfn(ffn, router, shared if shared.neuron_count else None)


def _serialize_ffn(ffn: DenseFfn | RoutedFfn) -> Fields:
    if isinstance(ffn, DenseFfn):
        return {
            "neurons": ffn.neuron_count,
            "activation": ffn.activation,
            "gated": ffn.gated,
            "experts": 0,
        }
    return _serialize_ffn(ffn.expert) | {
        "experts": ffn.router.expert_count,
        "experts_per_token": ffn.router.top_k,
        "softmax_among_all": ffn.router.unnormalized,
        "shared_neurons": ffn.shared.neuron_count if ffn.shared else 0,
    }


def deserialize_architecture(stored: Fields) -> Architecture:
    if PARTS_KEY in stored:
        return deserialize_tree(stored[PARTS_KEY])
    fields = _DEFAULTS | stored
    layers = []
    layer_types = fields["layer_kinds"] or [FULL_ATTENTION] * fields["layers"]
    for index, layer_type in enumerate(layer_types):
        layer_fields = fields | fields.get(OVERRIDES_KEY, {}).get(str(index), {})
        mixer = _deserialize_mixer(layer_fields, layer_type)
        layers.append(Layer(mixer, _deserialize_ffn(layer_fields)))
    return Architecture(
        family=fields["family"],
        hidden_size=fields["hidden"],
        max_context=fields["max_context"],
        embedding=Embedding(
            vocab_size=fields["vocabulary"],
            tied=fields["tied"],
            scale=fields["embedding_scale"],
            projected_size=fields["embedding_size"],
            learned_positions=not fields["rope"],
            position_offset=fields["position_offset"],
        ),
        layers=tuple(layers),
        norm=Norm(
            epsilon=fields["norm_epsilon"],
            centred=fields["norm"] == "layer",
            pre_norm=fields["norm_first"],
            final=fields["final_norm"],
        ),
        residual_scale=fields["residual_scale"],
        logit_scale=fields["logit_scale"],
    )


def _serialize_layers(architecture: Architecture) -> Fields:
    """Take each common field from the first layer that has it, visiting routed layers first."""
    common: Fields = {}
    overrides: dict[str, Fields] = {}
    routed = architecture.routed_ffns
    for index in sorted(range(len(architecture.layers)), key=lambda index: index not in routed):
        layer = architecture.layers[index]
        assert layer.ffn
        for name, value in (_serialize_mixer(layer.mixer) | _serialize_ffn(layer.ffn)).items():
            if common.setdefault(name, value) != value:
                overrides.setdefault(str(index), {})[name] = value
    fallbacks = {"experts_per_token": 0, "rope": common.get("sliding_rope", {})}
    return fallbacks | common | ({OVERRIDES_KEY: overrides} if overrides else {})


def _serialize_flat(architecture: Architecture) -> Fields:
    embedding, norm = architecture.embedding, architecture.norm
    return {
        **_DEFAULTS,
        "layer_kinds": [_get_layer_type(layer.mixer) for layer in architecture.layers],
        "tied": embedding.tied,
        "embedding_scale": embedding.scale,
        "embedding_size": embedding.projected_size,
        "position_offset": embedding.position_offset,
        "norm_epsilon": norm.epsilon,
        "norm": "layer" if norm.centred else "rms",
        "norm_first": norm.pre_norm,
        "final_norm": norm.final,
        "residual_scale": architecture.residual_scale,
        "logit_scale": architecture.logit_scale,
        **_serialize_layers(architecture),
    }


def serialize_architecture(architecture: Architecture) -> Fields:
    sizes = {
        "family": architecture.family,
        "layers": len(architecture.layers),
        "hidden": architecture.hidden_size,
        "max_context": architecture.max_context,
        "vocabulary": architecture.vocab_size,
    }
    layers = architecture.layers
    if all(layer.ffn and isinstance(layer.mixer, Attention | DeltaNet) for layer in layers):
        flat = sizes | _serialize_flat(architecture)
        if deserialize_architecture(flat) == architecture:
            return flat
    return sizes | {PARTS_KEY: serialize_tree(architecture)}
