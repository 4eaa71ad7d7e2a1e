"""Generate the training text with the model itself, so that none is downloaded."""

import itertools
from collections.abc import Iterator

import numpy as np

from flashstream.calibration.corpus import USER_TEXT_KIND, Corpus
from flashstream.decoder.decoder import ALL_OUTPUTS
from flashstream.decoder.kv_cache import KvCache
from flashstream.decoder.spans import Span
from flashstream.model import Model
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.utils.progress import ProgressCallback

MAX_BATCH_SEQUENCES = 64  # sequences in a pass
_SAMPLING_GROUP_SIZE = 256
# The kinds of prompt, in their proportions. After a bare "word", the model picks the subject.
PROMPTS = ("word", "chat", "prose", "word", "code", "chat", "word", "languages", "prose", "word")
_PLACEHOLDER = "\u2063"


def _iterate_prompts(
    model: Model, corpus: Corpus, random: np.random.Generator
) -> Iterator[list[int]]:
    text = model.text
    start = text.tokenizer.encode("").ids
    chat = None
    if text.has_template:  # cut before the user's text, so that the model writes both turns
        rendered = text.render_chat([{"role": "user", "content": _PLACEHOLDER}])
        prefix = rendered.partition(_PLACEHOLDER)[0]
        chat = text.tokenizer.encode(prefix, add_special_tokens=False).ids
    for kind in itertools.cycle(PROMPTS):
        if kind == "chat" and chat:
            yield chat
        elif kind in corpus.fitted:
            position = random.integers(len(corpus.fitted[kind]))
            yield start + corpus.fitted[kind][position : position + 16]
        else:
            yield [*start, int(random.integers(text.tokenizer.get_vocab_size()))]


def _sample_token(logits: np.ndarray, random: np.random.Generator) -> int:
    """Sample a group of tokens and then one of it: a full cumulative sum is as slow as a pass."""

    def sample_index(weights: np.ndarray) -> int:
        sums = weights.cumsum(dtype=np.float64)
        return int(sums.searchsorted(sums[-1] * random.random()))

    weights = np.exp(logits - logits.max())
    starts = np.arange(0, len(weights), _SAMPLING_GROUP_SIZE)
    start = int(starts[sample_index(np.add.reduceat(weights, starts))])
    return start + sample_index(weights[start : start + _SAMPLING_GROUP_SIZE])


def _generate_batch(
    model: Model, rows: np.ndarray, prompts: list[list[int]], random: np.random.Generator
) -> None:
    """Fill `rows`, which are decoded in one batch."""
    caches = [KvCache(model.decoder.pools) for _ in rows]
    tokens = [prompt[0] for prompt in prompts]
    for index in range(rows.shape[1]):
        tokens = [p[index] if index < len(p) else t for p, t in zip(prompts, tokens, strict=True)]
        rows[:, index] = tokens
        spans = [Span(kv, index, [token]) for kv, token in zip(caches, tokens, strict=True)]
        logits = model.decoder.forward(spans, len(spans))
        tokens = [_sample_token(row, random) for row in logits]
    for kv in caches:
        kv.trim(0)


def generate_training_text(
    model: Model, corpus: Corpus, count: int, length: int, progress: ProgressCallback
) -> np.ndarray:
    """Return [count, length] tokens. Up to half are the user's text, if there is any."""
    random, rows = np.random.default_rng(0), np.empty((count, length), np.int64)
    start, user_tokens = model.text.tokenizer.encode("").ids, corpus.fitted.get(USER_TEXT_KIND, [])
    user_length = length - len(start)
    user_row_count = min(len(user_tokens) // user_length, count // 2)
    for row in range(user_row_count):
        rows[row] = start + user_tokens[row * user_length : (row + 1) * user_length]
    prompts = _iterate_prompts(model, corpus, random)
    batch_size = min(
        model.plan.page_count * PAGE_TOKENS // length // 2,
        model.decoder.get_max_pass_tokens(ALL_OUTPUTS) // 2,
        MAX_BATCH_SEQUENCES,
    )
    for start_row in range(user_row_count, count, max(batch_size, 1)):
        progress("Writing text to train on", start_row, count)
        batch = rows[start_row : start_row + max(batch_size, 1)]
        _generate_batch(model, batch, [next(prompts) for _ in batch], random)
    return rows[random.permutation(count)]
