"""Helpers for the tests that compare generated tokens."""

from unittest import mock

from flashstream.generation.estimators import PassTimeEstimator


def generate(model, prompt, max_tokens, **options):
    """Return the finished answer of exactly `max_tokens` tokens, if the context holds them."""
    answer = model.generate(prompt, max_tokens=max_tokens, ignore_eos=True, **options)
    answer.read()
    return answer


def generate_uncached(model, prompt, max_tokens, **options):
    """Return the token ids that `model` generates with an empty prefix cache."""
    model.engine.prefix_cache.clear()
    answer = generate(model, prompt, max_tokens, **options)
    assert not answer.stats.reused_tokens
    return answer.token_ids


def patch_pass_time(base_s, per_token_s):
    """Make the speculator assume these costs, so that its trees do not depend on timing."""
    return mock.patch.object(
        PassTimeEstimator, "estimate_seconds", lambda self, counts: base_s + per_token_s * counts
    )


def run_with_preemption(model, prompts, max_tokens, preemption_rate, random):
    """Run up to three of `prompts` at once, admitting and preempting them at random.

    Yield each prompt with its finished sequence.
    """
    waiting, running = list(prompts), {}
    while waiting or running:
        if waiting and len(running) < 3 and (not running or random.random() < 0.3):
            prompt = waiting.pop()
            running[model.create_sequence(prompt, max_tokens, ignore_eos=True)] = prompt
        model.engine.step(list(running))
        if random.random() < preemption_rate:
            model.engine.release(next(iter(running)), cache_prefix=random.random() < 0.5)
        for sequence in [sequence for sequence in running if sequence.finish_reason]:
            model.engine.release(sequence)
            yield running.pop(sequence), sequence
