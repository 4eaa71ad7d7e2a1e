"""The subprocess that runs llguidance.

A small schema can make the compiler use unbounded memory, or overflow its stack. That ends only
this process, which has no state that its parent cannot resend.
"""

import functools
import os
import pickle
import signal
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

from flashstream.systems import system

TOKENIZE, DONE = "tokenize", "done"  # this process's message types: a request, and a response
GRAMMAR_CACHE_SIZE = 2  # an agent sends the same tools with every turn
MAX_ALTERNATIVES = 20_000  # the library's default of 2,000 is too low for 500 optional fields


class MatcherConfig(NamedTuple):
    """The first message. Batches of token bytes follow, until there are `vocab_size` tokens."""

    vocab_size: int
    end_tokens: list[int]
    special_tokens: list[int]
    max_heap_bytes: int


class MaskRequest(NamedTuple):
    """The response is an error message, and a bitmask of the allowed next tokens."""

    matcher_id: int
    source: str | None  # only in a matcher's first request
    tokens: list[int]  # accepted since its previous request
    evicted_id: int | None  # a matcher to delete first


class ValidationRequest(NamedTuple):
    """The response is whether `arguments` match `schema`."""

    schema: dict[str, Any]
    arguments: Any


def _receive_message() -> Any:
    return pickle.load(sys.stdin.buffer)


def _send_message(message_type: str, value: Any) -> None:
    pickle.dump((message_type, value), sys.stdout.buffer)
    sys.stdout.buffer.flush()


class _Vocabulary(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        """Tokenize `text` in the parent: a second tokenizer would take hundreds of MB."""
        _send_message(TOKENIZE, text)
        return _receive_message()


def _read_tokenizer(config: MatcherConfig) -> Any:
    from llguidance import LLTokenizer, TokenizerWrapper

    tokens: list[bytes] = []
    while len(tokens) < config.vocab_size:
        tokens += _receive_message()
    vocabulary = _Vocabulary(
        tokens=tokens,
        eos_token_id=config.end_tokens[0],
        bos_token_id=None,
        special_token_ids=config.special_tokens,
    )
    tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=config.end_tokens)
    tokens.clear()
    return tokenizer


def main() -> None:
    from llguidance import LLMatcher, LLParserLimits

    # A terminal or a service manager signals the process group. This exits with its parent instead.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    config = MatcherConfig(*_receive_message())
    system.limit_process_memory(config.max_heap_bytes)
    tokenizer = _read_tokenizer(config)
    limits = LLParserLimits(
        max_items_in_row=MAX_ALTERNATIVES,
        step_max_items=20 * MAX_ALTERNATIVES,
        verbose_errors=False,
    )

    @functools.lru_cache(GRAMMAR_CACHE_SIZE)
    def compile_grammar(source: str) -> LLMatcher:
        return LLMatcher(tokenizer, source, log_level=0, limits=limits)

    matchers: dict[int, LLMatcher] = {}
    _send_message(DONE, None)
    while True:
        message_type, fields = _receive_message()
        if message_type == ValidationRequest.__name__:
            from flashstream.grammar.call_validation import validate_arguments  # 5 MB

            _send_message(DONE, validate_arguments(*fields))
            continue
        request = MaskRequest(*fields)
        if request.evicted_id is not None:
            del matchers[request.evicted_id]
        if request.source is not None:
            matchers[request.matcher_id] = compile_grammar(request.source).deep_copy()
        matcher = matchers[request.matcher_id]
        for token in request.tokens:
            if not matcher.is_stopped():
                matcher.consume_token(token)
        mask = matcher.compute_bitmask()
        _send_message(DONE, (matcher.get_error().partition("\n")[0], mask))


if __name__ == "__main__":
    try:
        main()
    except (EOFError, BrokenPipeError):
        os._exit(0)
