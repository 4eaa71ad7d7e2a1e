"""Build a BPE tokenizer from a list of tokens."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from flashstream.checkpoint.gguf.added_tokens import AddedTokens
from flashstream.checkpoint.tokenizer.merges import Merge, serialize_with_merges
from flashstream.text.pretokenizers import PreTokenizerSpec


def derive_merges(scores: Sequence[float], vocabulary: dict[str, int]) -> Iterator[Merge]:
    """Yield merges ordered by the merged token's score, as in SentencePiece and tiktoken."""

    def get_rank(token: str) -> float:
        return -scores[vocabulary[token]]

    for _, tied_tokens in groupby(sorted(vocabulary, key=get_rank), get_rank):
        merges = [
            (token[:index], token[index:])
            for token in tied_tokens
            for index in range(1, len(token))
            if token[:index] in vocabulary and token[index:] in vocabulary
        ]
        # A tie goes to the leftmost pair, so a run of spaces grows from its start.
        yield from sorted(merges, key=lambda merge: -len(merge[0]))


def build_byte_level_tokenizer(spec: PreTokenizerSpec, added: AddedTokens) -> Tokenizer:
    tokenizer = Tokenizer(BPE(ignore_merges=spec.ignore_merges))
    tokenizer.pre_tokenizer = spec.build_pre_tokenizer()
    byte_encoder = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # An added token is plain text, but one such as DeepSeek's "ü" would be decoded as a byte.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    replacements = [
        decoders.Replace(_match_exactly(token), byte_encoder.pre_tokenize_str(token)[0][0])
        for token in added.special
        if not token.isascii() and set(token) <= alphabet
    ]
    decoder = decoders.ByteLevel()
    tokenizer.decoder = decoders.Sequence([*replacements, decoder]) if replacements else decoder
    return tokenizer


def _match_exactly(text: str) -> Regex:
    return Regex(r"\A" + "".join(rf"\x{{{ord(character):x}}}" for character in text) + r"\z")


def serialize_tokenizer(
    empty_tokenizer: Tokenizer,
    vocabulary: dict[str, int],
    merges: Iterable[Merge],
    added: AddedTokens,
) -> bytes:
    """Insert the tokens into the JSON of `empty_tokenizer`: building Gemma's takes 500 MB."""
    document = json.loads(empty_tokenizer.to_str())
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    document["added_tokens"] = [
        {"id": vocabulary[token], "content": token, **flags, "special": added.special[token]}
        for token in sorted(added.special, key=vocabulary.__getitem__)
    ]
    document["model"]["vocab"] = vocabulary
    return serialize_with_merges(document, merges)
