"""The text on which predictors are fitted and evaluated, all written for this project."""

import json
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from flashstream.errors import FlashStreamError
from flashstream.text.codec import TextCodec

WINDOW_TOKENS = 512
HELD_OUT_TOKENS = 2000
SAMPLE_TOKENS = 2048
USER_TEXT_KIND = "your text"

_TOOLS: dict[str, dict[str, list]] = {
    "get_weather": {"city": ["Lisbon", "Nairobi", "Osaka", "Lima"], "unit": ["celsius", "kelvin"]},
    "search_files": {"pattern": ["*.py", "TODO", "^def "], "limit": [5, 20], "hidden": [False]},
    "create_event": {"title": ["Dentist", "Team review"], "start": ["2027-03-14T09:30:00Z"]},
    "run_query": {"sql": ["SELECT name, total FROM orders WHERE total > 100 ORDER BY name"]},
    "convert_currency": {"amount": [12.5, 980, 4300.75], "to": ["EUR", "JPY", "BRL"]},
    "send_message": {"to": [["ops@example.com"]], "body": ["The build is green.", "Running late"]},
    "run_shell": {"command": ["git log -3 --oneline", "du -sh build/"], "timeout": [30, None]},
    "find_route": {"stops": [[[48.85, 2.35], [50.11, 8.68]]], "mode": ["rail", "bicycle"]},
}
_JSON_TYPES = {str: "string", bool: "boolean", list: "array"}


def estimate_text_bytes(content: str | None) -> int:
    """Estimate the memory of `content`: two copies, and two of up to one token per byte."""
    return 2 * sys.getsizeof(content) + 9 * len(content.encode()) if content else 0


def _generate_tool_calls() -> Iterator[str]:
    rng = random.Random(0)
    for _ in range(60):
        name = rng.choice(list(_TOOLS))
        arguments = {key: rng.choice(values) for key, values in _TOOLS[name].items()}
        types = {k: {"type": _JSON_TYPES.get(type(v), "number")} for k, v in arguments.items()}
        call = {"id": f"call_{rng.getrandbits(32):x}", "name": name, "arguments": arguments}
        result = {"ok": rng.random() < 0.8, "elapsed_ms": rng.randrange(900), "request": arguments}
        schema = {"name": name, "parameters": {"type": "object", "properties": types}}
        messages = [schema, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", **result}]
        yield "\n".join(json.dumps(m, indent=rng.choice([None, None, 2])) for m in messages)


def _split_passages(text: str, size: int = 1500) -> list[str]:
    return [text[start : start + size] for start in range(0, len(text), size)]


def _read_passages(name: str, separator: str) -> list[str]:
    return (Path(__file__).parent / "texts" / f"{name}.txt").read_text("utf-8").split(separator)


def load_default_passages() -> dict[str, list[str]]:
    prose, languages = _read_passages("prose", "\n\n"), _read_passages("languages", "\n\n")
    code = _read_passages("code", "\n%%\n")  # code has blank lines of its own
    calls = list(_generate_tool_calls())
    return {"prose": prose, "code": code, "languages": languages, "tool calls": calls}


def split_windows(tokens: Sequence[int], start: list[int], size: int) -> Iterator[list[int]]:
    """Split `tokens` into windows of at most `size`, each beginning with `start`."""
    length = size - len(start)
    windows = ([*start, *tokens[i : i + length]] for i in range(0, len(tokens), length))
    return (window for window in windows if len(window) > 1)


def iterate_tokens(text: TextCodec, content: str) -> Iterator[int]:
    """Tokenize `content` in slices, which bounds the tokenizer's memory."""
    for part in _split_passages(content, 50_000):
        yield from text.tokenizer.encode(part, add_special_tokens=False).ids


def tokenize(text: TextCodec, content: str) -> list[int]:
    return list(iterate_tokens(text, content))


@dataclass
class Corpus:
    moment_windows: list[list[int]]  # predictors are fitted to the moments of these
    sample_windows: list[list[int]]  # and their thresholds are set on these
    held_out: dict[str, list[list[int]]]
    fitted: dict[str, list[int]]  # by kind: all tokens that are not held out

    def to_fields(self) -> dict[str, object]:
        """Return the JSON form. Its digest identifies an unfinished calibration in a store."""
        windows = {"summed": self.moment_windows, "sampled": self.sample_windows}
        return {**windows, "held_out": self.held_out, "fitted": self.fitted}


def build_corpus(
    text: TextCodec,
    user_text: str | None,
    token_count: int,
    context: int,
    user_token_count: int = 0,
) -> Corpus:
    """Hold out `token_count` tokens of each kind, in whole passages, and fit on about as many."""
    kinds = load_default_passages()
    if user_text is not None:
        kinds[USER_TEXT_KIND] = _split_passages(user_text, max(1, min(1500, len(user_text) // 8)))
    corpus, start = Corpus([], [], {}, {}), text.tokenizer.encode("").ids
    size, user_token_count = min(WINDOW_TOKENS, context), user_token_count or 4 * token_count
    for kind, passages in kinds.items():
        random.Random(0).shuffle(passages)
        held_out: list[int] = []
        fitted: list[int] = []
        max_fitted = user_token_count if kind == USER_TEXT_KIND else token_count
        for index, passage in enumerate(passages):
            if len(held_out) >= token_count and len(fitted) >= max_fitted:
                break
            # At least a quarter is fitted, however short the text.
            target = held_out if len(held_out) < token_count and index % 4 < 3 else fitted
            target += tokenize(text, passage + "\n\n" * (kind != USER_TEXT_KIND))
        if len(held_out) < min(token_count, 64):
            message = f"{kind} is too short to calibrate on: {len(held_out)} tokens can be held out"
            raise FlashStreamError(f"{message}; give at least a page")
        corpus.held_out[kind] = list(split_windows(held_out[:token_count], start, size))
        corpus.fitted[kind] = fitted
        sample_count = min(min(len(fitted), max_fitted) // 4, SAMPLE_TOKENS // len(kinds))
        corpus.sample_windows += split_windows(fitted[:sample_count], start, size)
        corpus.moment_windows += split_windows(fitted[sample_count:max_fitted], start, size)
    return corpus
