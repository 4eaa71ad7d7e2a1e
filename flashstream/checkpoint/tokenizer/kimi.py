"""Build Kimi K2's tokenizer from tiktoken.model. Its other rules ship only as code."""

import os
from base64 import b64decode
from pathlib import Path
from typing import Any

from flashstream.checkpoint.formats.files import TIKTOKEN, read_json, require_small_file
from flashstream.checkpoint.gguf.added_tokens import AddedTokens
from flashstream.checkpoint.tokenizer import bpe
from flashstream.checkpoint.tokenizer.tokenizer_files import TOKENIZER_CONFIG
from flashstream.errors import CheckpointError
from flashstream.text.codec import BYTE_BY_CHARACTER
from flashstream.text.pretokenizers import PRE_TOKENIZERS

_RESERVED_TOKEN_COUNT = 256  # ids after the file's tokens; tokenizer_config.json names some
_CHARACTER_BY_BYTE = {byte: character for character, byte in BYTE_BY_CHARACTER.items()}


def _decode_token(encoded: bytes) -> str:
    return "".join(_CHARACTER_BY_BYTE[byte] for byte in b64decode(encoded, validate=True))


def _read_ranks(path: Path) -> dict[str, int]:
    require_small_file(path)
    with path.open("rb") as file:
        rows = filter(None, map(bytes.split, file))
        return {_decode_token(token): int(rank) for token, rank in rows}


def _build_from_tiktoken(path: Path, settings: dict[str, Any]) -> tuple[bytes, dict[str, Any]]:
    ranks = _read_ranks(path)
    declared = {int(index): token for index, token in settings["added_tokens_decoder"].items()}
    vocabulary, special = dict(ranks), dict[str, bool]()
    for index in range(len(ranks), len(ranks) + _RESERVED_TOKEN_COUNT):
        token = declared.get(index, {"content": f"<|reserved_token_{index}|>"})
        vocabulary[token["content"]], special[token["content"]] = index, token.get("special", True)
    added_tokens = AddedTokens(special, end_tokens=[])
    merges = bpe.derive_merges(range(0, -len(ranks), -1), ranks)
    roles = {name: settings[name] for name in ("bos_token", "eos_token")}
    empty_tokenizer = bpe.build_byte_level_tokenizer(PRE_TOKENIZERS["kimi-k2"], added_tokens)
    tokenizer = bpe.serialize_tokenizer(empty_tokenizer, vocabulary, merges, added_tokens)
    return tokenizer, {"special_tokens": roles, "eos_token_id": vocabulary[roles["eos_token"]]}


def is_kimi_tokenizer(directory: Path) -> bool:
    auto_map = read_json(directory / TOKENIZER_CONFIG).get("auto_map")
    return os.path.lexists(directory / TIKTOKEN) and "tokenization_kimi." in str(auto_map)


def build_kimi_tokenizer(directory: Path) -> tuple[bytes, dict[str, Any]]:
    path, settings = directory / TIKTOKEN, read_json(directory / TOKENIZER_CONFIG)
    try:
        return _build_from_tiktoken(path, settings)
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        raise CheckpointError(f"cannot load the tokenizer ({path}): {error!r:.200}") from error
