"""The mapping from each of llama.cpp's architectures to a family."""

from typing import Any

from flashstream.checkpoint.gguf.mappings import deepseek, gemma, hybrids, llama, qwen
from flashstream.checkpoint.gguf.mappings.base import ArchitectureMapping
from flashstream.errors import CheckpointError

__all__ = ["MAPPINGS", "ArchitectureMapping", "get_mapping"]

MAPPINGS = deepseek.MAPPINGS | gemma.MAPPINGS | hybrids.MAPPINGS | llama.MAPPINGS | qwen.MAPPINGS


def get_mapping(keys: dict[str, Any], origin: str) -> ArchitectureMapping:
    if (name := str(keys.get("general.architecture"))) not in MAPPINGS:
        raise CheckpointError(
            f"{origin}: the architecture {name!r:.80} is not supported. Supported: "
            f"{', '.join(sorted(MAPPINGS))}"
        )
    return MAPPINGS[name]
