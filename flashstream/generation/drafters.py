"""Drafters, which propose the next tokens for speculative decoding."""

from array import array
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from flashstream.decoder.decoder import ALL_OUTPUTS, Decoder
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span
from flashstream.generation.inputs import build_tree_spans
from flashstream.generation.prefill import prefill
from flashstream.generation.sampling import Sampler

DraftPath = tuple[int, ...]  # draft tokens that follow the history
DraftToken = tuple[int, float]  # a token, and the drafter's confidence in it

MAX_BRANCH_COUNT = 4
SHARPNESS = 1.5  # a draft's top token is accepted more often than its probability suggests
NGRAM_WINDOW = 8192  # the latest tokens, which are searched
_NGRAM_CONFIDENCES = ((2, 0.3), (3, 0.45), (4, 0.6), (6, 0.8))  # by matched length


class Drafter(Protocol):
    def prepare_history(self, kv: KvCache, history: list[int], sampler: Sampler) -> bool:
        """Prepare to continue `history`, whose cache is `kv`. Return False if it cannot."""

    def propose_tokens(self, paths: Sequence[DraftPath]) -> list[list[DraftToken]]:
        """Return the candidates, best first, after each of `paths`.

        The first call has only the empty path. Later paths extend earlier ones by a candidate.
        """


class NgramDrafter:
    """Proposes the token that followed the latest earlier match of the last few tokens."""

    def __init__(self) -> None:
        self._source: list[int] = []  # the latest history, which its sequence only appends to
        self._source_length, self._history = 0, array("I")

    def prepare_history(self, kv: KvCache, history: list[int], sampler: Sampler) -> bool:
        if history is not self._source:
            self._source, self._source_length, self._history = history, 0, array("I")
        self._history.extend(history[max(self._source_length, len(history) - NGRAM_WINDOW) :])
        del self._history[:-NGRAM_WINDOW]
        self._source_length, self._history_bytes = len(history), self._history.tobytes()
        return any(self.propose_tokens([()]))

    def _find_continuation(self, path: DraftPath) -> list[DraftToken]:
        recent = self._history[-_NGRAM_CONFIDENCES[-1][0] :] + array("I", path)
        candidates, end = [], len(self._history_bytes) - 4
        for length, confidence in _NGRAM_CONFIDENCES:  # a match ends no later than a shorter one
            offset = self._history_bytes.rfind(recent[-length:].tobytes(), 0, end)
            if offset < 0 or len(recent) < length:
                break
            end = offset + 4 * length
            if offset % 4 == 0:
                candidates = [(self._history[end // 4], confidence)]
        return candidates

    def propose_tokens(self, paths: Sequence[DraftPath]) -> list[list[DraftToken]]:
        return [self._find_continuation(path) for path in paths]


class ModelDrafter:
    """Runs a draft model. It shares the target's random numbers, so their samples often agree."""

    def __init__(self, decoder: Decoder, vocab_size: int) -> None:
        self._decoder, self._vocab_size = decoder, vocab_size
        self._cached_path: DraftPath = ()  # the branch in the KV cache

    def prepare_history(self, kv: KvCache, history: list[int], sampler: Sampler) -> bool:
        self._kv, self._history, self._sampler = kv.draft, history, sampler
        model = self._decoder.architecture
        self._kv.keep_prefix(history)
        is_in_vocabulary = max(history[len(self._kv.tokens) :]) < model.vocab_size
        return is_in_vocabulary and len(history) + 64 < model.short_context

    def _select_candidates(self, logits: np.ndarray, path: DraftPath) -> list[DraftToken]:
        scores = self._sampler.compute_scores(logits[: self._vocab_size], [*self._history, *path])
        tokens = np.flatnonzero(scores > scores.max() - 5)
        weights = np.exp((scores[tokens] - scores[tokens].max(initial=-np.inf)) * SHARPNESS)
        top = np.argsort(-weights)[:MAX_BRANCH_COUNT]
        return list(zip(tokens[top].tolist(), (weights[top] / weights.sum()).tolist(), strict=True))

    def _compute_root_logits(self) -> np.ndarray:
        *_, logits = prefill(self._decoder, self._kv, self._history)
        return logits[0]

    def _compute_node_logits(self, nodes: list[DraftPath]) -> np.ndarray:
        spans = build_tree_spans(self._kv, len(self._history), nodes)
        return self._decoder.forward(spans, len(nodes))

    def propose_tokens(self, paths: Sequence[DraftPath]) -> list[list[DraftToken]]:
        if paths == [()]:
            self._cached_path = ()
            return [self._select_candidates(self._compute_root_logits(), ())]
        max_nodes, pending = self._decoder.get_max_pass_tokens(ALL_OUTPUTS), sorted(paths)
        candidates: dict[DraftPath, list[DraftToken]] = {}
        while pending:
            # The cache holds one branch, so the ancestors of any other are computed again.
            nodes, batch = dict[DraftPath, None](), list[DraftPath]()
            while pending and (not batch or len(nodes) + len(pending[0]) <= max_nodes):
                batch.append(path := pending.pop(0))
                ancestors = (path[:end] for end in range(1, len(path)))
                uncached = [node for node in ancestors if self._cached_path[: len(node)] != node]
                nodes |= dict.fromkeys([*uncached, path])
                self._cached_path = path
            logits = dict(zip(nodes, self._compute_node_logits(list(nodes)), strict=True))
            candidates |= {path: self._select_candidates(logits[path], path) for path in batch}
        return [candidates[path] for path in paths]


class MtpDrafter(ModelDrafter):
    """Runs the model's multi-token prediction layer, feeding back its own hidden states."""

    def prepare_history(self, kv: KvCache, history: list[int], sampler: Sampler) -> bool:
        self._kv, self._history, self._sampler = kv, history, sampler
        return True

    def _compute_root_logits(self) -> np.ndarray:
        kv, history, start = self._kv, self._history, len(self._kv.tokens)
        inputs = [kv.hidden_states.get((i, history[i])) for i in range(start - 1, len(history) - 1)]
        logits, states = self._decoder.forward_mtp([Span(kv, start, history[start:])], inputs, 1)
        self._hidden_states: dict[DraftPath, np.ndarray] = {(): states[0]}
        return logits[0]

    def _compute_node_logits(self, nodes: list[DraftPath]) -> np.ndarray:
        spans = build_tree_spans(self._kv, len(self._history), nodes)
        inputs = [self._hidden_states[node[:-1]] for node in nodes]
        logits, states = self._decoder.forward_mtp(spans, inputs, len(nodes))
        self._hidden_states |= zip(nodes, states, strict=True)
        return logits
