"""The error for a prompt that exceeds the context suggests only options that work."""

import re

import pytest

import flashstream
from flashstream import BudgetError, ContextError

MAX_CONTEXT = 1 << 20


@pytest.fixture(scope="module")
def long_store(store):
    return store("llama", max_position_embeddings=MAX_CONTEXT)


def get_overflow_message(model, prompt):
    with pytest.raises(ContextError) as error:
        model.generate(prompt)
    assert f"this model's maximum context length is {model.context} tokens" in str(error.value)
    return str(error.value)


@pytest.mark.parametrize(("factor", "suggestion_count"), [(1.1, 2), (3, 1)])
def test_each_suggestion_fits_the_prompt(long_store, factor, suggestion_count):
    with pytest.raises(BudgetError) as error:
        flashstream.load(long_store, memory=1, context=100_000)
    memory = error.value.minimum
    with flashstream.load(long_store, memory) as model:
        prompt = "z" * int(model.context * factor)
        message = get_overflow_message(model, prompt)
    suggestions = re.findall(r"--context (\d+) --(memory|kv-bits) (\w+)", message)
    assert len(suggestions) == suggestion_count
    for context, flag, value in suggestions:
        options = (
            {"memory": value} if flag == "memory" else {"memory": memory, "kv_bits": int(value)}
        )
        with flashstream.load(long_store, context=int(context), **options) as model:
            assert model.generate(prompt).stats.prompt_tokens > len(prompt)


@pytest.mark.parametrize(
    ("context", "token_count", "ending"),
    [
        (64, 100, "start with --context 1024"),
        (64, MAX_CONTEXT + 1, "no option can raise it above 1,048,576. Shorten the prompt"),
        (MAX_CONTEXT, MAX_CONTEXT + 1, "which no option can raise. Shorten the prompt"),
    ],
)
def test_limit_unrelated_to_memory_suggests_no_budget(long_store, context, token_count, ending):
    with flashstream.load(long_store, "4G", context=context) as model:
        assert get_overflow_message(model, [5] * token_count).endswith(ending)
