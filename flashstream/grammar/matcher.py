"""Compute a grammar's token masks, with llguidance in a subprocess."""

import itertools
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from flashstream.errors import RequestError
from flashstream.grammar import matcher_process
from flashstream.grammar.matcher_process import MaskRequest, MatcherConfig, ValidationRequest
from flashstream.grammar.schema_limits import COMPILE_TIMEOUT_S, MAX_COMPILE_BYTES
from flashstream.text.codec import TextCodec
from flashstream.utils.sizes import MIB

_VOCABULARY_BATCH_SIZE = 4096
_TOO_COMPLEX_MESSAGE = (
    f"it takes more than {MAX_COMPILE_BYTES >> 20} MiB or {COMPILE_TIMEOUT_S} s, "
    "or nests too deeply"
)

# Measured on Linux, with a margin.
MATCHER_CODE_BYTES = 12 * MIB  # the part of the subprocess that is not heap
_MATCHER_BYTES, _MATCHER_BYTES_PER_TOKEN, _MATCHER_BYTES_PER_SEQUENCE = 10 * MIB, 560, MIB


def estimate_matcher_bytes(vocab_size: int, max_sequences: int) -> int:
    """Return an upper bound on the subprocess's memory."""
    heap_bytes = _MATCHER_BYTES + _MATCHER_BYTES_PER_TOKEN * vocab_size + MAX_COMPILE_BYTES
    return MATCHER_CODE_BYTES + heap_bytes + _MATCHER_BYTES_PER_SEQUENCE * max_sequences


class _MatcherClient:
    """The connection to one subprocess. Methods raise OSError or EOFError after it exits."""

    def __init__(self, codec: TextCodec, max_sequences: int) -> None:
        self._codec, self._max_sequences = codec, max_sequences
        # The number of tokens sent to each live matcher, by id, least recently used first.
        self._sent_counts: dict[int, int] = {}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", matcher_process.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # At the memory limit, a backtrace would load 22 MiB of symbols and then be discarded.
            env=os.environ | {"RUST_BACKTRACE": "0"},
        )

    def _send_message(self, message: Any) -> None:
        assert self._process.stdin
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()

    def _receive_response(self) -> Any:
        assert self._process.stdout
        while (message := pickle.load(self._process.stdout))[0] == matcher_process.TOKENIZE:
            # If the result is empty, the model samples among all tokens that match.
            self._send_message(self._codec.encode_continuation(message[1].decode()))
        return message[1]

    def send_vocabulary(self, config: MatcherConfig) -> None:
        special_ids, get_bytes = self._codec.special_ids, self._codec.get_token_bytes
        self._send_message(tuple(config))
        for tokens in itertools.batched(range(config.vocab_size), _VOCABULARY_BATCH_SIZE):
            batch = [special_ids.get(token, "").encode() or get_bytes(token) for token in tokens]
            self._send_message(batch)
        self._receive_response()

    def _send_request(self, request: MaskRequest | ValidationRequest) -> Any:
        self._send_message((type(request).__name__, tuple(request)))
        return self._receive_response()

    def send_with_timeout(self, request: MaskRequest | ValidationRequest) -> Any:
        watchdog = threading.Timer(COMPILE_TIMEOUT_S, self._process.kill)
        watchdog.start()
        try:
            return self._send_request(request)
        finally:
            watchdog.cancel()

    def request_mask(self, matcher: "GrammarMatcher") -> tuple[str, bytes]:
        """Send the new tokens of `matcher`, and its grammar too if the subprocess lacks it."""
        matcher_id, tokens, sent_counts = matcher.matcher_id, matcher.tokens, self._sent_counts
        sent_count = sent_counts.pop(matcher_id, None)
        sent_counts[matcher_id] = len(tokens)
        if sent_count is not None:
            return self._send_request(MaskRequest(matcher_id, None, tokens[sent_count:], None))
        evicted_id = None
        # One spare entry, so that checking a new grammar evicts no running sequence's matcher.
        if len(sent_counts) > self._max_sequences + 1:
            del sent_counts[evicted_id := next(iter(sent_counts))]
        # llguidance bounds the work of computing a mask, but not that of compiling.
        return self.send_with_timeout(MaskRequest(matcher_id, matcher.source, tokens, evicted_id))

    def close(self) -> None:
        with suppress(OSError), self._process:
            self._process.kill()


class GrammarMatcher:
    """One sequence's position in a grammar. Its state in the subprocess is created lazily."""

    def __init__(self, backend: "GrammarBackend", source: str) -> None:
        self._backend, self.source = backend, source
        self.matcher_id = next(backend.matcher_ids)
        self.tokens: list[int] = []
        self.error_message = ""

    def copy(self) -> "GrammarMatcher":
        """Return a matcher at the start of the same grammar."""
        return GrammarMatcher(self._backend, self.source)

    def compute_forbidden_mask(self) -> np.ndarray:
        """Return bool[vocab_size], True for each token that cannot be next.

        On failure, set `error_message`.
        """
        mask = b""
        if not self.error_message:
            self.error_message, mask = self._backend.compute_token_mask(self)
        bits = np.frombuffer(mask or b"\0", np.uint8)
        return np.unpackbits(bits, count=self._backend.vocab_size, bitorder="little") == 0

    def accept_token(self, token: int) -> None:
        self.tokens.append(token)


class GrammarBackend:
    """Owns the subprocess: starts it for the first grammar, and restarts it after a crash."""

    def __init__(
        self,
        codec: TextCodec,
        vocab_size: int,
        max_sequences: int,
        reserve_memory: Callable[[int], None],
    ) -> None:
        """`vocab_size` is the number of logits, which may differ from the tokenizer's size.

        `reserve_memory(nbytes)` reserves the subprocess's memory from the budget.
        """
        self._codec, self.vocab_size, self._max_sequences = codec, vocab_size, max_sequences
        self._reserve_memory = reserve_memory
        self._nbytes = estimate_matcher_bytes(vocab_size, max_sequences)
        self._client: _MatcherClient | None = None
        self._lock, self.matcher_ids = threading.Lock(), itertools.count(1)

    def _start_process(self) -> _MatcherClient:
        codec = self._codec
        vocab_size = max(self.vocab_size, codec.tokenizer.get_vocab_size())
        heap_bytes = self._nbytes - MATCHER_CODE_BYTES
        config = MatcherConfig(vocab_size, codec.end_tokens, [*codec.special_ids], heap_bytes)
        self._client = _MatcherClient(codec, self._max_sequences)
        self._client.send_vocabulary(config)
        return self._client

    def _run_with_restart[T](self, operation: Callable[[_MatcherClient], T], on_failure: T) -> T:
        """Run `operation`. Return `on_failure` if it crashes even a new subprocess."""
        with self._lock:
            while True:
                is_new_process = self._client is None
                try:
                    return operation(self._client or self._start_process())
                except (OSError, EOFError, pickle.UnpicklingError):
                    self._stop_process()
                    if is_new_process:
                        return on_failure

    def compute_token_mask(self, matcher: GrammarMatcher) -> tuple[str, bytes]:
        """Return an error message, empty on success, and a bitmask of the allowed next tokens."""
        request_mask = partial(_MatcherClient.request_mask, matcher=matcher)
        return self._run_with_restart(request_mask, (_TOO_COMPLEX_MESSAGE, b""))

    def validate_arguments(self, schema: dict[str, Any], arguments: Any) -> bool:
        """Check `arguments` against `schema`. Call `compile_grammar` first, to reserve memory."""
        request = ValidationRequest(schema, arguments)
        return self._run_with_restart(lambda client: client.send_with_timeout(request), False)

    def compile_grammar(self, source: str, param: str) -> GrammarMatcher:
        """Compile the Lark `source`, or raise RequestError for the request parameter `param`.

        `source` must match special tokens as `<[id]>`, and all others as text.
        """
        if not self._codec.end_tokens:
            raise RequestError(f"{param} needs an end token, and this model has none", param)
        self._reserve_memory(self._nbytes)
        probe = GrammarMatcher(self, source)
        probe.compute_forbidden_mask()
        if probe.error_message:
            raise RequestError(f"the schema cannot be followed: {probe.error_message:.500}", param)
        return probe.copy()

    def _stop_process(self) -> None:
        if self._client:
            self._client.close()
        self._client = None

    def close(self) -> None:
        with self._lock:
            self._stop_process()
