"""Estimate a conversion's memory use before the checkpoint is opened.

Most of it is the tokenizer's, and is proportional to the vocabulary size.
"""

import mmap
import struct
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from flashstream.checkpoint.formats import files
from flashstream.checkpoint.tokenizer.tokenizer_files import find_vocabulary_file
from flashstream.errors import BudgetError
from flashstream.store.layouts import round_up
from flashstream.utils.sizes import MIB, format_size

# Measured on Linux, with a margin.
PARENT_PROCESS_BYTES = 48 * MIB  # `chat`, `generate` or `serve`, while it waits for its conversion
CONVERTER_BYTES = 68 * MIB
TORCH_BYTES = 150 * MIB  # only pytorch_model.bin needs it
WRITER_BYTES = 64 * MIB  # for each thread
TRANSFORMERS_BYTES = 56 * MIB
MISTRAL_COMMON_BYTES = 64 * MIB
# For each token, with its merges.
JSON_BYTES = 120  # the finished tokenizer, and its copy as a table
PARSED_BYTES = 1000  # the tokenizer as Python objects, to compare it with a draft's
GGUF_BUILDING_BYTES = 200
GGUF_STRING_BYTES = 110  # for each token or merge in a header
_ENTRY_BYTES = 20  # of JSON, for a token or a merge
_DERIVED_MERGES = 2  # for each token, where a file lists none
_GGUF_SEARCH_BYTES = 32 * MIB


class _VocabularyFormat(NamedTuple):
    token_marker: bytes  # occurs about once for each token
    bytes_per_token: int  # transformers' peak
    library_bytes: int = TRANSFORMERS_BYTES


_FORMATS = {
    files.TOKENIZER: _VocabularyFormat(b'":', 620),
    "vocab.json": _VocabularyFormat(b'":', 800),
    "tokenizer.model": _VocabularyFormat(b"\x15", 1500),  # protobuf's tag of a piece's score
    files.TEKKEN: _VocabularyFormat(b"{", 2200, TRANSFORMERS_BYTES + MISTRAL_COMMON_BYTES),
    files.TIKTOKEN: _VocabularyFormat(b"\n", 400, library_bytes=0),
}


class _Footprint(NamedTuple):
    token_count: int
    resident_bytes: int  # from opening it until the conversion ends
    tokenizer_build_bytes: int  # additionally, while the tokenizer is built


def _count_occurrences(path: Path, *markers: bytes) -> int:
    files.require_small_file(path)
    with path.open("rb") as file:
        blocks = iter(partial(file.read, MIB), b"")
        return sum(block.count(mark) for block in blocks for mark in markers)


def _estimate_directory(directory: Path) -> _Footprint:
    has_pickles = any(path.suffix == ".bin" for path in files.list_weight_files(directory))
    resident = TORCH_BYTES * has_pickles
    if not (path := find_vocabulary_file(directory)):
        return _Footprint(0, resident, 0)
    spec = _FORMATS[path.name]
    tokens = _count_occurrences(path, spec.token_marker)
    return _Footprint(tokens, resident, spec.library_bytes + tokens * spec.bytes_per_token)


def _read_gguf_list_length(data: mmap.mmap, key: bytes) -> int:
    """Return the length of the list `key`, without the memory cost of parsing the header.

    Return 0 for a corrupt length, which the GGUF reader reports later.
    """
    if (key_offset := data.find(struct.pack("<Q", len(key)) + key, 0, _GGUF_SEARCH_BYTES)) < 0:
        return 0
    offset = key_offset + 8 + len(key) + 8  # after the key, the list's type and that of its items
    length = int.from_bytes(data[offset : offset + 8], "little")
    return length if length < len(data) // 8 else 0


def _count_gguf_tokens_and_merges(path: Path) -> tuple[int, int]:
    files.require_file(path := files.list_split_files(path)[0])
    if not path.stat().st_size:
        return 0, 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        tokens = _read_gguf_list_length(data, b"tokenizer.ggml.tokens")
        return tokens, _read_gguf_list_length(data, b"tokenizer.ggml.merges")


def _estimate_gguf(path: Path) -> _Footprint:
    tokens, merges = _count_gguf_tokens_and_merges(path)
    return _Footprint(tokens, (tokens + merges) * GGUF_STRING_BYTES, tokens * GGUF_BUILDING_BYTES)


def estimate_tokenizer_bytes(source: Path) -> int:
    """Return a slight overestimate of the tokenizer's size in a store, or 0 if it has none."""
    if not source.is_dir():
        tokens, merges = _count_gguf_tokens_and_merges(source)
        return (tokens + (merges or tokens * _DERIVED_MERGES)) * _ENTRY_BYTES
    if not (path := find_vocabulary_file(source)):
        return 0
    tokens = _count_occurrences(path, _FORMATS[path.name].token_marker)
    if path.name != files.TOKENIZER:
        return tokens * (1 + _DERIVED_MERGES) * _ENTRY_BYTES
    # Indentation is removed, and each merge that is written "a b" becomes ["a","b"].
    string_count = _count_occurrences(path, b'"') // 2
    merge_count = max(string_count - tokens - 2 * _count_occurrences(path, b"["), 0)
    compact_bytes = path.stat().st_size - _count_occurrences(path, b" ", b"\r", b"\n")
    return (compact_bytes + 5 * merge_count) * 102 // 100


def fit_thread_count(budget: int, threads: int, sources: Sequence[Path]) -> int:
    """Return how many of `threads` fit in `budget`. `sources` are a checkpoint and any draft."""
    resident, min_bytes = PARENT_PROCESS_BYTES + CONVERTER_BYTES, 0
    for index, path in enumerate(sources):
        part = _estimate_directory(path) if path.is_dir() else _estimate_gguf(path)
        min_bytes = max(min_bytes, resident + part.resident_bytes + part.tokenizer_build_bytes)
        resident += part.resident_bytes + part.token_count * JSON_BYTES
        if index:
            min_bytes = max(min_bytes, resident + part.token_count * PARSED_BYTES)
    min_bytes = round_up(max(min_bytes, resident + WRITER_BYTES), MIB)
    if budget < min_bytes:
        message = f"a memory budget of {format_size(budget)} is too small to convert this model"
        raise BudgetError(message, min_bytes)
    return min(threads, (budget - resident) // WRITER_BYTES)
