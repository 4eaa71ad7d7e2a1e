"""The optional backend operations that a model requires."""

from flashstream.architecture import Architecture, DeltaNet, Mamba, ShortConvolution
from flashstream.systems.hardware import OptionalOperation


def _find_operations(model: Architecture) -> set[OptionalOperation]:
    mixers, has_ngrams = model.distinct_mixers, any(layer.ngrams for layer in model.layers)
    has_convolutions = any(isinstance(mixer, Mamba | ShortConvolution) for mixer in mixers)
    required = {
        OptionalOperation.RECURRENCE: any(isinstance(mixer, DeltaNet) for mixer in mixers),
        OptionalOperation.CACHED_ROWS: any(mixer.cache_specs for mixer in mixers),
        OptionalOperation.CONVOLUTIONS: has_ngrams or has_convolutions,
        OptionalOperation.STREAMS: bool(model.streams),
        OptionalOperation.LAYER_EMBEDDINGS: bool(model.embedding.per_layer_size),
        OptionalOperation.SHARED_KV: model.has_shared_kv,
    }
    return {operation for operation, is_required in required.items() if is_required}


def find_required_operations(*models: Architecture | None) -> set[OptionalOperation]:
    return {operation for model in models if model for operation in _find_operations(model)}
