"""The half of a layer through which tokens interact: attention, or a recurrence."""

from flashstream import architecture as specs
from flashstream.decoder.executor import Executor
from flashstream.decoder.mixers.attention import AttentionMixer
from flashstream.decoder.mixers.base import MixerBlock
from flashstream.decoder.mixers.compressed import CompressedMixer
from flashstream.decoder.mixers.indexed import IndexedMixer
from flashstream.decoder.mixers.latent import LatentMixer
from flashstream.decoder.mixers.recurrent import DeltaNetMixer, MambaMixer, ShortConvolutionMixer


def create_mixer(executor: Executor, layer: int, spec: specs.Mixer) -> MixerBlock:
    match spec:
        case specs.Attention():
            return (IndexedMixer if spec.indexer else AttentionMixer)(executor, layer, spec)
        case specs.LatentAttention():
            return LatentMixer(executor, layer, spec)
        case specs.CompressedAttention():
            return CompressedMixer(executor, layer, spec)
        case specs.DeltaNet():
            return DeltaNetMixer(executor, layer, spec)
        case specs.Mamba():
            return MambaMixer(executor, layer, spec)
        case specs.ShortConvolution():
            return ShortConvolutionMixer(executor, layer, spec)
    raise TypeError(f"layer {layer} has a mixer of an unknown type: {spec!r}")
