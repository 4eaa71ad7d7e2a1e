import re
from types import SimpleNamespace

from flashstream.calibration.corpus import (
    HELD_OUT_TOKENS,
    WINDOW_TOKENS,
    build_corpus,
    load_default_passages,
)

LANGUAGE_PATTERNS = {
    "Python": r"\bdef \w+\(.*:\n|^import pandas",
    "C": r"#include <std|\bmalloc\(",
    "C++": r"\bstd::",
    "C#": r"async Task<",
    "Go": r"\bfunc .* :?=",
    "Java": r"@Service|\.stream\(\)",
    "JavaScript": r"addEventListener|\bexport (class|function)",
    "Kotlin": r"\bfun \w+\(",
    "PHP": r"<\?php",
    "Ruby": r"\bbelongs_to\b",
    "Rust": r"\bpub fn\b",
    "SQL": r"GROUP BY",
    "shell": r"env bash",
}


class CoarseTokenizer:
    """Makes a token of every four characters, which is fewer than real tokenizers make of code."""

    def __init__(self):
        self.vocabulary = []

    def encode(self, text, add_special_tokens=True):
        start = len(self.vocabulary)
        self.vocabulary += [text[i : i + 4] for i in range(0, len(text), 4)]
        return SimpleNamespace(ids=list(range(start, len(self.vocabulary))))

    def detect_languages(self, windows):
        code = "".join(self.vocabulary[token] for window in windows for token in window)
        return {
            name
            for name, pattern in LANGUAGE_PATTERNS.items()
            if re.search(pattern, code, re.M | re.S)
        }


def test_both_code_splits_are_full_and_cover_several_languages():
    tokenizer = CoarseTokenizer()
    corpus = build_corpus(
        SimpleNamespace(tokenizer=tokenizer), None, HELD_OUT_TOKENS, WINDOW_TOKENS
    )
    held_out, fitted = corpus.held_out["code"], corpus.fitted["code"][:HELD_OUT_TOKENS]
    assert sum(map(len, held_out)) == len(fitted) == HELD_OUT_TOKENS
    for part in (held_out, [fitted]):
        assert len(tokenizer.detect_languages(part)) >= 6
        assert "Python" in tokenizer.detect_languages(part)


def test_code_sample_excludes_our_source_and_has_few_imports():
    lines = "\n".join(load_default_passages()["code"]).splitlines()
    assert not any("flashstream" in line.lower() for line in lines)
    imports = [line for line in lines if re.match(r"(import|from|use|using|#include) ", line)]
    assert len(imports) < 0.02 * len(lines)
