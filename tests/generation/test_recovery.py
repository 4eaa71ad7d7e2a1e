"""Interrupts and background saves must neither leak a page nor change a generated token."""

import os
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import tiny
from generation_helpers import generate

import flashstream
from flashstream.generation import prompt_cache

PROMPT = tiny.make_tokens(150)
FAMILIES = ["llama", "qwen3-next"]
KV_STATE_MODULES = {
    *(f"flashstream.decoder.{name}" for name in ("kv_cache", "kv_allocator")),
    *(f"flashstream.generation.{name}" for name in ("engine", "scheduler", "prefix_cache")),
    *(f"flashstream.generation.{name}" for name in ("inputs", "sequence", "prompt_cache")),
}


@contextmanager
def trace_lines(module_prefixes, interrupt_index=None):
    """Yield the function name of each line run in these modules. Press Ctrl-C before one line."""
    function_names, prefixes = [], tuple(module_prefixes)

    def on_line(frame, event, _):
        if event == "line":
            function_names.append(frame.f_code.co_name)
            if len(function_names) - 1 == interrupt_index:
                raise KeyboardInterrupt
        return on_line

    def on_call(frame, *_):
        return on_line if frame.f_globals.get("__name__", "").startswith(prefixes) else None

    sys.settrace(on_call)
    try:
        yield function_names
    finally:
        sys.settrace(None)


@pytest.mark.parametrize("name", FAMILIES)
def test_interrupt_at_any_line_leaks_no_page(store, name):
    model = flashstream.load(store(name), context=96, draft=False, threads=1)
    full_prompt, allocator = tiny.make_tokens(96, 1), model.decoder.pools
    expected = generate(model, full_prompt, 1).token_ids

    def run_prompts():
        for prompt in (PROMPT[:70], [*PROMPT[:66], 9], PROMPT[60:]):
            generate(model, prompt, 2)

    with trace_lines(KV_STATE_MODULES) as function_names:
        run_prompts()
    assert {"release", "trim", "allocate_page"} <= {*function_names}
    for index in np.random.default_rng(0).choice(len(function_names) - 50, 120, replace=False):
        with pytest.raises(KeyboardInterrupt), trace_lines(KV_STATE_MODULES, index):
            run_prompts()
            run_prompts()
        assert generate(model, full_prompt, 1).token_ids == expected
    model.engine.prefix_cache.clear()
    assert allocator.used_bytes == 0
    assert len(allocator.state_pool.free_addresses) == model.plan.state_count


@pytest.mark.parametrize("name", ["llama", "granitemoe"])
def test_interrupt_while_streaming_corrupts_no_weight(store, name):
    names = (
        "ram_cache",
        "read_queue",
        "prefetcher",
        "pass_memory",
        "selectors.dense",
        "selectors.experts",
        "tiles",
    )
    modules = [f"flashstream.streaming.{name}" for name in names]
    model = tiny.load_streamed(store(name), 0.6, draft=False, threads=1)
    expected = model.logits(PROMPT[:9])

    def run_prompts():
        model.chat("the fox " * 4, max_tokens=2).read()
        model.logits(PROMPT[:40])

    with trace_lines(modules) as function_names:
        run_prompts()
    for index in np.random.default_rng(0).choice(len(function_names) // 2, 60, replace=False):
        with pytest.raises(KeyboardInterrupt), trace_lines(modules, index):
            run_prompts()
            run_prompts()
        np.testing.assert_array_equal(model.logits(PROMPT[:9]), expected)


def run_with_engine(model, prompt):
    """Generate as the server does, without waiting for the prompt cache."""
    sequence = model.create_sequence(prompt, 6, ignore_eos=True)
    while not sequence.finish_reason:
        model.engine.step([sequence])
    model.engine.release(sequence)
    return [*sequence.unread_tokens]


@contextmanager
def block_fsync():
    is_released, fsync = threading.Event(), os.fsync
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prompt_cache.os, "fsync", lambda file: (is_released.wait(), fsync(file)))
        try:
            yield
        finally:
            is_released.set()


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("sequence_count", [2, 4])
def test_generation_continues_during_a_save(store, tmp_path, name, sequence_count):
    """With pages for two sequences, later prompts need the pages of the pending saves."""
    prompts = [PROMPT, tiny.make_tokens(150, 1), tiny.make_tokens(150, 2)]
    reference = flashstream.load(store(name))
    expected = [generate(reference, prompt, 6).token_ids for prompt in prompts]
    options = {"context": 160, "prompt_cache": tmp_path, "sequences": sequence_count}
    with flashstream.load(store(name), **options) as model, block_fsync():
        concurrent_answer = model.generate([5, 6], max_tokens=20, ignore_eos=True)
        next(concurrent_answer)
        assert [run_with_engine(model, prompt) for prompt in prompts] == expected
        assert len([next(concurrent_answer) for _ in range(15)]) == 15
        assert not list(tmp_path.rglob("*.page"))
    with flashstream.load(store(name), **options) as model:
        answers = [generate(model, prompt, 6) for prompt in prompts[::-1]]
        assert [answer.token_ids for answer in answers] == expected[::-1]
        assert answers[0].stats.reused_tokens == 128
    assert not list(tmp_path.rglob("*.partial"))
