"""A model as data: a frozen list of layers, which the converter, planner and decoder all read."""

from flashstream.architecture.layers import DenseFfn, Layer, NgramEmbedding, RoutedFfn, Router
from flashstream.architecture.mixers import (
    Attention,
    CompressedAttention,
    Indexer,
    LatentAttention,
    Mixer,
    Pooling,
    Rope,
    RowCacheSpec,
)
from flashstream.architecture.model import (
    Architecture,
    Embedding,
    GatedStreams,
    HyperStreams,
    Norm,
    QueryScaling,
)
from flashstream.architecture.recurrent_mixers import Convolution, DeltaNet, Mamba, ShortConvolution

__all__ = [
    "Architecture",
    "Attention",
    "CompressedAttention",
    "Convolution",
    "DeltaNet",
    "DenseFfn",
    "Embedding",
    "GatedStreams",
    "HyperStreams",
    "Indexer",
    "LatentAttention",
    "Layer",
    "Mamba",
    "Mixer",
    "NgramEmbedding",
    "Norm",
    "Pooling",
    "QueryScaling",
    "Rope",
    "RoutedFfn",
    "Router",
    "RowCacheSpec",
    "ShortConvolution",
]
