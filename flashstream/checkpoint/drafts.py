"""Check that one model can be the draft model of another."""

import json
import re
from typing import NamedTuple

from flashstream.architecture import Architecture
from flashstream.errors import CheckpointError

MAX_EXTRA_TOKENS = 128  # the tolerated difference between the vocabularies, as in llama.cpp
_PADDING = re.compile(r"\[PAD\d+\]")  # the name of unused rows in llama.cpp's converter


class DraftingModel(NamedTuple):
    """The draft or the target model, from a checkpoint or a store."""

    architecture: Architecture
    tokenizer: bytes | None


def _get_tokens_by_id(tokenizer: bytes) -> dict[int, str]:
    document = json.loads(tokenizer)
    vocab = document["model"]["vocab"]
    if isinstance(vocab, dict):
        tokens = {token_id: token for token, token_id in vocab.items()}
    else:  # a Unigram model lists tokens with their scores
        tokens = {token_id: token for token_id, (token, _) in enumerate(vocab)}
    tokens |= {added["id"]: added["content"] for added in document["added_tokens"]}
    return {token_id: token for token_id, token in tokens.items() if not _PADDING.fullmatch(token)}


def _has_same_vocabulary(target: DraftingModel, draft: DraftingModel) -> bool:
    if not target.tokenizer or not draft.tokenizer:
        sizes = (target.architecture.vocab_size, draft.architecture.vocab_size)
        return target.tokenizer == draft.tokenizer and sizes[0] == sizes[1]
    expected, actual = map(_get_tokens_by_id, (target.tokenizer, draft.tokenizer))
    is_consistent = all(actual[index] == expected[index] for index in actual.keys() & expected)
    return is_consistent and len(expected.keys() ^ actual.keys()) <= MAX_EXTRA_TOKENS


def check_draft(name: str, draft: DraftingModel, target: DraftingModel) -> None:
    if draft.architecture.routed_ffns or draft.architecture.is_recurrent:
        raise CheckpointError(f"{name} has experts or recurrent layers, so it cannot be a draft")
    if not _has_same_vocabulary(target, draft):
        raise CheckpointError(f"{name} has another vocabulary, so it cannot draft for this model")
