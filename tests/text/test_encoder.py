"""Compare windowed encoding with the library's encoding of the complete text."""

import functools
import random
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, normalizers, processors
from tokenizers.models import BPE
from tokenizers.trainers import BpeTrainer

from flashstream import ContextError, FlashStreamError
from flashstream.planning.reservations import TOKENIZING_BYTES_PER_CHARACTER, TOKENIZING_WINDOW
from flashstream.text.encoder import WINDOW_BYTES, WindowedEncoder
from flashstream.text.pretokenizers import PRE_TOKENIZERS

CODE = Path(random.__file__).read_text("utf-8")
WORKING_BYTES = TOKENIZING_BYTES_PER_CHARACTER * TOKENIZING_WINDOW  # as the planner counts it
TEXT_LENGTH = 3 * WINDOW_BYTES
_generator = random.Random(0)
_RUNS = [" ", "\n", "a", "1", "!", "中", "ab ", "\t", " \n", "<s>"]
TEXTS = {
    "code": CODE,
    "spaces": "x" + " " * TEXT_LENGTH + "y",
    "spaces between lines": "a\n" + " " * TEXT_LENGTH + "\nb",
    "lines after a mark": "!" + "\n" * TEXT_LENGTH + " \nx",
    "one letter": "a" * TEXT_LENGTH,
    "digits": "".join(_generator.choices("012", k=TEXT_LENGTH)),
    "cjk": "".join(_generator.choices("中文字😀", k=TEXT_LENGTH // 2)),
    "runs": "".join(
        _generator.choice(_RUNS) * _generator.choice([1, 3, 200, 3000]) for _ in range(80)
    ),
}


@functools.cache
def train_tokenizer(kind):
    tokenizer = Tokenizer(BPE(unk_token="</s>"))
    if kind == "sentencepiece":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = PRE_TOKENIZERS[
            "llama3" if kind == "bytes" else kind
        ].build_pre_tokenizer()
    samples = [part for text in TEXTS.values() for part in (text[:300], text[-300:])] * 3
    trainer = BpeTrainer(
        vocab_size=900, max_token_length=40, special_tokens=["</s>"], show_progress=False
    )
    tokenizer.train_from_iterator([*samples, "!\n\n \n", "\n   \n"], trainer)
    tokenizer.add_special_tokens(["<s>", "</s>", AddedToken("<greedy>", rstrip=True)])
    added = [(name, tokenizer.token_to_id(name)) for name in ("<s>", "</s>")]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=added)
    return tokenizer


def create_encoder(kind="bytes"):
    return WindowedEncoder(train_tokenizer(kind).to_str().encode(), {})


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("name", TEXTS)
def test_windowed_tokens_match_complete_encoding(kind, name):
    assert (
        create_encoder(kind).encode(TEXTS[name], 10**6)
        == train_tokenizer(kind).encode(TEXTS[name]).ids
    )


@pytest.mark.parametrize("digit_count", [TEXT_LENGTH - 2, TEXT_LENGTH - 1, TEXT_LENGTH])
def test_digits_that_are_grouped_from_the_right_cross_windows(digit_count):
    text, kind = TEXTS["digits"][:digit_count], "tekken-num3"
    assert create_encoder(kind).encode(text, 10**6) == train_tokenizer(kind).encode(text).ids


def test_bos_token_is_not_duplicated():
    assert create_encoder().encode("<s>a", 9) == train_tokenizer("bytes").encode("a").ids


def test_text_longer_than_context_is_rejected():
    with pytest.raises(ContextError, match="about"):
        create_encoder().encode(CODE * 100, 1000)


def test_token_longer_than_window_is_rejected():
    with pytest.raises(FlashStreamError, match="8,192 bytes"):
        create_encoder().encode("a <greedy>" + " " * TEXT_LENGTH + "b", 1000)


MEMORY_SCRIPT = """
import random, sys
from flashstream.systems.machine import get_peak_memory
from flashstream.text.encoder import WindowedEncoder
encoder, generator = WindowedEncoder(sys.stdin.buffer.read(), {}), random.Random(0)
words = " ".join("".join(generator.choices("abcdefgh", k=200)) for _ in range(2000))
texts = [words, ("\\n" + " " * 60 + "x") * 16000, " " * 1000000]
open("/proc/self/clear_refs", "w").write("5")  # resets the peak
before = get_peak_memory()
print(max(len(encoder.encode(text, 10**7)) for text in texts), get_peak_memory() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it resets the peak through /proc")
@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_memory_does_not_grow_with_the_text(kind):
    command, tokenizer = (
        [sys.executable, "-c", MEMORY_SCRIPT],
        train_tokenizer(kind).to_str().encode(),
    )
    tokens, growth = map(int, subprocess.check_output(command, input=tokenizer).split())
    assert TOKENIZING_WINDOW == WINDOW_BYTES
    assert growth < WORKING_BYTES + 16 * tokens  # small ids are shared, so the list is pointers
