"""Incremental decoding must produce the same text as decoding all tokens at once."""

import random

import tiny
from tokenizers import Tokenizer, decoders, models

from flashstream.text.codec import IncrementalDetokenizer, TextCodec


def create_codec(tokenizer):
    return TextCodec(tokenizer.to_str().encode(), {"chat_template": None})


def decode_incrementally(codec, tokens, prefix_tokens=()):
    detokenizer = IncrementalDetokenizer(codec, prefix_tokens)
    return "".join(map(detokenizer.add_token, tokens)) + detokenizer.get_pending_text()


def test_deltas_concatenate_to_complete_decoding():
    codec, generator = create_codec(tiny.make_tokenizer().backend_tokenizer), random.Random(0)
    text_tokens = codec.encode("naïve 日本語 🙂👩\u200d👩\u200d👧 the end", 999)
    assert "\ufffd" not in decode_incrementally(codec, text_tokens)
    random_tokens = [generator.choices(range(290), k=12) for _ in range(200)]
    for tokens in (text_tokens, text_tokens[:-9], *random_tokens):
        assert decode_incrementally(codec, tokens) == codec.decode(tokens)


def test_continuation_preserves_leading_space():
    tokenizer = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}, "▁one"))
    tokenizer.decoder = decoders.Metaspace()
    codec = create_codec(tokenizer)
    assert decode_incrementally(codec, [1, 0]) == "two one"
    assert decode_incrementally(codec, [1, 0], prefix_tokens=[0]) == " two one"
