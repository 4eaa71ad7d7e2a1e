"""How the files of one of llama.cpp's architectures differ from the defaults."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from flashstream.checkpoint.gguf.header import Config, GgufHeader
from flashstream.checkpoint.gguf.tensor_names import NameMap


@dataclass(frozen=True)
class ArchitectureMapping:
    model_type: str
    read_settings: Callable[[GgufHeader], Config] = lambda header: {}  # these take precedence
    renamed_keys: dict[str, str] = field(default_factory=dict)  # GGUF key to config key
    custom_keys: tuple[str, ...] = ()  # left to `read_settings`: neither copied nor checked
    required_values: dict[str, Any] = field(default_factory=dict)  # each key's one supported value
    tensor_names: NameMap = field(default_factory=dict)
    natively_fused: tuple[str, ...] = ()  # tensors that the original has fused too: never split
    unused_tensors: tuple[str, ...] = ()  # tensors that the family does not read
    bundled_prefixes: tuple[str, ...] = ()  # of tensors that are not the text model's: skipped
    norms_without_offset: tuple[str, ...] = ()  # stored without the family's `norm_offset`
    permutes_qk: bool = False  # the converter reordered queries and keys for interleaved RoPE
