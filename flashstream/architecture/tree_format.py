"""Serialise any architecture as a tree of JSON objects, each with a class name and fields."""

from dataclasses import fields, is_dataclass
from typing import Any

from flashstream.architecture import layers, mixers, model, recurrent_mixers

CLASS_KEY = "class"
# The disk format: each class's stored name, then the stored keys of its fields, in their order.
# These strings never change, whatever the code calls the class or the field.
_STORED_NAMES: dict[type, str] = {
    model.Architecture: """Architecture family hidden max_context embedding layers norm
        residual_scale logit_scale logit_cap streams query_growth mtp_layer""",
    model.Embedding: """Embedding vocabulary tied scale projected_size learned_positions
        position_offset per_layer_size""",
    model.Norm: "Norm epsilon centred before_branch final output_epsilon",
    model.GatedStreams: "GatedStreams count rank",
    model.HyperStreams: "HyperStreams count rounds epsilon",
    model.QueryScaling: "QueryGrowth rate period",
    layers.Layer: "Layer mixer ffn ngrams",
    layers.DenseFfn: "DenseFfn neurons activation gated bound",
    layers.RoutedFfn: "RoutedFfn expert router shared",
    layers.Router: """Router experts experts_per_token among_all scoring scale groups
        groups_per_token hashed""",
    layers.NgramEmbedding: "Ngrams multipliers table_sizes head_size boundary_token convolution",
    mixers.Rope: "Rope dimensions parameters paired lag",
    mixers.Pooling: "Pooling size every gated overlapped",
    mixers.Indexer: "Indexer heads keys picks weighted",
    mixers.Attention: """Attention heads kv_heads head_size scale rope window gated
        values_from_keys kv_layer indexer""",
    mixers.LatentAttention: """LatentAttention heads query_rank latent_size plain_size value_size
        scale rope indexer reuses_picks""",
    mixers.CompressedAttention: """CompressedAttention heads head_size query_rank window rope
        out_groups out_rank pooling indexer""",
    recurrent_mixers.Convolution: "Convolution channels taps dilation",
    recurrent_mixers.DeltaNet: """DeltaNet key_heads value_heads key_size value_size taps cycled
        gate""",
    recurrent_mixers.Mamba: "Mamba heads head_size state_size groups taps",
    recurrent_mixers.ShortConvolution: "ShortConvolution convolution",
}
_CLASSES = {names.split()[0]: part_class for part_class, names in _STORED_NAMES.items()}


def _get_fields_by_key(part_class: type) -> dict[str, Any]:
    return dict(zip(_STORED_NAMES[part_class].split()[1:], fields(part_class), strict=True))


def serialize_tree(value: Any) -> Any:
    """Serialise `value`, omitting each field that has its default."""
    if isinstance(value, tuple):
        return [serialize_tree(element) for element in value]
    if not is_dataclass(value):
        return value
    return {CLASS_KEY: _STORED_NAMES[type(value)].split()[0]} | {
        key: serialize_tree(getattr(value, field.name))
        for key, field in _get_fields_by_key(type(value)).items()
        if getattr(value, field.name) != field.default
    }


def deserialize_tree(value: Any) -> Any:
    """Invert `to_parts`. Raise ValueError for an unknown class or key."""
    if isinstance(value, list):
        return tuple(deserialize_tree(element) for element in value)
    if not (isinstance(value, dict) and CLASS_KEY in value):
        return value
    if not (part_class := _CLASSES.get(value[CLASS_KEY])):
        raise ValueError(f"the architecture has the unknown class {value[CLASS_KEY]!r:.80}")
    fields_by_key, keys = _get_fields_by_key(part_class), value.keys() - {CLASS_KEY}
    if unknown_keys := sorted(keys - fields_by_key.keys()):
        raise ValueError(f"{value[CLASS_KEY]} has the unknown fields {unknown_keys!r:.80}")
    return part_class(**{fields_by_key[key].name: deserialize_tree(value[key]) for key in keys})
