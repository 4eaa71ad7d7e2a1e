"""Unpaired surrogates become U+FFFD, in Python strings and in JSON text."""

import json
import random

from flashstream.text.surrogates import replace_surrogate_escapes, replace_surrogates


def test_pairs_are_joined_and_lone_surrogates_are_replaced():
    assert replace_surrogates("\ude00a\ud83d\ude00\ud83d") == "\ufffda😀\ufffd"


def test_replacing_escapes_equals_replacing_after_parsing():
    fragments = ["\ud83d", "\ude00", "😀", "\\", "ud83d", '"', "é", "\ud7ff", "\ue000", "\n"]
    for seed in range(500):
        json_text = json.dumps("".join(random.Random(seed).choices(fragments, k=6)))
        expected = replace_surrogates(json.loads(json_text))
        assert json.loads(replace_surrogate_escapes(json_text)) == expected, json_text
