"""Locate a checkpoint's tokenizer files.

Qwen4 has only `tiktoken.model` at its root, and the equivalent `tokenizer.json` in a subdirectory.
"""

import os
from pathlib import Path

from flashstream.checkpoint.formats import files

TOKENIZER_CONFIG = "tokenizer_config.json"
COMPAT_DIRECTORY = "tokenizer-compat"
_EXTRA_TOKEN_FILES = ("special_tokens_map.json", "added_tokens.json")
_COMPAT_NAMES = (files.TOKENIZER, TOKENIZER_CONFIG, *_EXTRA_TOKEN_FILES, files.TEMPLATE)
# Conversion reads these too, so a download must include those that the repository has.
COMPAT_FILES = tuple(f"{COMPAT_DIRECTORY}/{name}" for name in _COMPAT_NAMES)


def uses_compat_directory(directory: Path) -> bool:
    has_compat_file = os.path.lexists(directory / COMPAT_DIRECTORY / files.TOKENIZER)
    return has_compat_file and not os.path.lexists(directory / files.TOKENIZER)


def resolve_tokenizer_file(directory: Path, name: str) -> Path:
    """Prefer the compat directory, if it is in use and has the file `name`."""
    compat_name = f"{COMPAT_DIRECTORY}/{name}"
    is_overridden = compat_name in COMPAT_FILES and os.path.lexists(directory / compat_name)
    return directory / (compat_name if is_overridden and uses_compat_directory(directory) else name)


def find_vocabulary_file(directory: Path) -> Path | None:
    """Return the file that holds the tokens, or None if the checkpoint has no tokenizer."""
    tokenizer_path = resolve_tokenizer_file(directory, files.TOKENIZER)
    return files.find_standard_vocabulary_file(tokenizer_path.parent)
