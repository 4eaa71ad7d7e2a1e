"""Speculative decoding: draft a tree of tokens, and verify all of it in one pass.

The sampler still chooses each token from the model's own logits. A draft token only determines
whether the logits after it are already computed, so the output is the same with any drafter.
"""

import time
from collections.abc import Collection, Sequence

import numpy as np

from flashstream.decoder.acceptance import AcceptanceEstimator
from flashstream.decoder.decoder import ALL_OUTPUTS, Decoder
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span
from flashstream.generation.drafters import Drafter, DraftPath, DraftToken
from flashstream.generation.estimators import MAX_TOKENS, PassTimeEstimator
from flashstream.generation.inputs import build_tree_spans
from flashstream.generation.sampling import Sampler

MAX_DRAFT_DEPTH = 24
MAX_DRAFT_WIDTH = 12  # nodes that one call to the drafter extends
PRIOR_TOP_ACCEPTANCE = 0.75  # the acceptance rate of a drafter's top token, before any sample

DraftTree = dict[DraftPath, float]  # each node's probability of being accepted
Proposals = dict[DraftPath, list[DraftToken]]  # the drafter's output for each extended node


class Speculator:
    def __init__(self, decoder: Decoder, drafter: Drafter) -> None:
        self._decoder, self._drafter, model = decoder, drafter, decoder.architecture
        self._pass_times = PassTimeEstimator(bool(model.routed_ffns or decoder.weights.neurons))
        # A branch would overwrite the previous one's keys before a layer that shares them runs.
        self._max_branch_count = 1 if model.has_shared_kv else None
        self._acceptance = AcceptanceEstimator()
        self._top_acceptance = PRIOR_TOP_ACCEPTANCE
        self._drafting_s = 0.0  # per call to the drafter

    def _choose_tree_size(
        self, probabilities: Sequence[float], elapsed_s: float, input_count: int, max_nodes: int
    ) -> tuple[float, int]:
        """Return the highest expected tokens per second, and the node count that gives it."""
        tokens = np.cumsum([1, *sorted(probabilities, reverse=True)[:max_nodes]])
        pass_s = self._pass_times.estimate_seconds(input_count + np.arange(len(tokens)))
        rates = tokens / (elapsed_s + pass_s)
        return float(rates.max()), int(rates.argmax())

    def _draft_tree(
        self, input_count: int, max_depth: int, max_nodes: int
    ) -> tuple[DraftTree, Proposals]:
        """Grow the tree while another call to the drafter is expected to raise the throughput."""
        tree, leaves, proposals = DraftTree(), DraftTree({(): 1.0}), Proposals()
        total_s, limits = 0.0, (input_count, max_nodes)
        while True:
            rate, node_count = self._choose_tree_size([*tree.values()], total_s, *limits)
            top_leaves = sorted(leaves, key=leaves.__getitem__, reverse=True)[:MAX_DRAFT_WIDTH]
            expected = [leaves[path] * self._top_acceptance for path in top_leaves]
            ranked = sorted([*tree.values(), *expected], reverse=True)
            next_rate, size = self._choose_tree_size(ranked, total_s + self._drafting_s, *limits)
            if next_rate <= rate or not size:
                break
            threshold = max(ranked[size - 1], expected[0] / 4) if expected else 1
            paths = [path for path, p in zip(top_leaves, expected, strict=True) if p >= threshold]
            if not paths:
                break
            start_time = time.perf_counter()
            for path, candidates in zip(paths, self._drafter.propose_tokens(paths), strict=True):
                proposals[path], parent = candidates[: self._max_branch_count], leaves.pop(path)
                for token, confidence in proposals[path]:
                    tree[*path, token] = parent * self._acceptance.estimate_probability(confidence)
                    if len(path) + 1 < max_depth:
                        leaves[*path, token] = tree[*path, token]
            total_s += (elapsed_s := time.perf_counter() - start_time)
            # Clamped, as a drafter's first call includes the prefill of the prompt.
            self._drafting_s += (min(elapsed_s, 2 * self._drafting_s + 1e-3) - self._drafting_s) / 4
        return dict(sorted(tree.items(), key=lambda item: -item[1])[:node_count]), proposals

    def _verify_tree(
        self, kv: KvCache, history: list[int], tree: DraftTree
    ) -> dict[DraftPath, np.ndarray]:
        """Run one pass, and return the logits after `history` and after each node of `tree`."""
        decoder, reader, start = self._decoder, self._decoder.weights.reader, len(kv.tokens)
        # Depth first with the likeliest branch last, as the KV cache keeps the last branch.
        nodes = sorted(tree, key=lambda p: [(tree[p[:n]], p[n - 1]) for n in range(1, len(p) + 1)])
        spans = [Span(kv, start, history[start:]), *build_tree_spans(kv, len(history), nodes)]
        token_count = len(history) - start + len(nodes)
        decoder.memory.reserve_workspace(decoder.get_pass_bytes(token_count, len(nodes) + 1))
        start_time, start_wait_s = time.perf_counter(), reader.waited_s
        logits = decoder.forward(spans, len(nodes) + 1)
        elapsed_s = time.perf_counter() - start_time
        self._pass_times.record_pass(token_count, elapsed_s, reader.waited_s - start_wait_s)
        return dict(zip([(), *nodes], logits, strict=True))

    def generate_tokens(
        self, kv: KvCache, history: list[int], sampler: Sampler, limit: int, ends: Collection[int]
    ) -> list[int]:
        """Return from 1 to `limit` next tokens, stopping at any of the end tokens `ends`."""
        input_count, tree, proposals = len(history) - len(kv.tokens), DraftTree(), Proposals()
        kv.allocate_pages(len(history) + min(limit - 1, MAX_DRAFT_DEPTH))
        max_nodes = min(self._decoder.get_max_pass_tokens(ALL_OUTPUTS), MAX_TOKENS) - input_count
        max_depth = min(limit - 1, MAX_DRAFT_DEPTH, max_nodes // 2)
        can_draft = max_depth > 0 and self._pass_times.has_samples
        if can_draft and self._drafter.prepare_history(kv, history, sampler):
            tree, proposals = self._draft_tree(input_count, max_depth, max_nodes)
        # The estimate returns to its prior while drafting is off, so that drafting is retried.
        self._top_acceptance += (PRIOR_TOP_ACCEPTANCE - self._top_acceptance) / 50

        logits, path = self._verify_tree(kv, history, tree), tuple[int, ...]()
        while path in logits:
            context = [*history, *path] if path else history  # a long history is slow to copy
            token, candidates = sampler(logits[path], context), proposals.get(path, [])
            for draft_token, confidence in candidates:
                self._acceptance.record_outcome(confidence, draft_token == token)
            if candidates:
                self._top_acceptance += ((candidates[0][0] == token) - self._top_acceptance) / 24
            path = (*path, token)
            if token in ends:  # a recurrent state could not rewind to here for the next prompt
                break
        kv.accept_draft(history, path)
        return list(path)
