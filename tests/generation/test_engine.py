"""Generation from a prompt to its end: tokens, stopping, threads and interrupts."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import torch
import transformers

import flashstream
from flashstream import ContextError, FlashStreamError
from flashstream.checkpoint.convert import convert
from flashstream.text.template import ChatTemplate

PROMPT = tiny.make_tokens(10)


def read_token_ids(answer):
    answer.read()
    return answer.token_ids


@pytest.mark.parametrize("name", ["llama", "granitemoe"])
def test_greedy_tokens_match_transformers(checkpoint, store, name):
    reference = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(name), dtype="float32")
    expected = reference.generate(torch.tensor([PROMPT]), max_new_tokens=40, eos_token_id=None)
    answer = tiny.load_streamed(store(name, "none")).generate(
        PROMPT, max_tokens=40, ignore_eos=True
    )
    assert read_token_ids(answer) == expected[0, 10:].tolist()
    assert answer.text == tiny.make_tokenizer().decode(answer.token_ids, skip_special_tokens=True)
    assert answer.finish_reason == "length"


def test_prompt_matches_transformers_with_one_start_token(store):
    codec, reference = flashstream.load(store()).text, tiny.make_tokenizer()
    messages = [{"role": "system", "content": "{{ 1 }}"}, {"role": "user", "content": "héllo"}]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert codec.encode_chat(messages, 99) == expected
    assert expected.count(0) == 1
    assert (
        codec.encode("<s>the fox", 99) == codec.encode("the fox", 99) == reference.encode("the fox")
    )


def test_template_cannot_run_code():
    with pytest.raises(FlashStreamError, match="unsafe"):
        ChatTemplate("{{ raise_exception.__globals__['json'].dumps(1) }}", {}).render([])


@pytest.mark.parametrize("file", ["config", "generation_config", "tokenizer_config"])
def test_end_token_from_any_config_file_stops_generation(store, checkpoint_copy, tmp_path, file):
    unconstrained = read_token_ids(
        flashstream.load(store()).generate(PROMPT, max_tokens=9, ignore_eos=True)
    )
    end_token = tiny.make_tokenizer().convert_ids_to_tokens(unconstrained[4])
    change = (
        {"eos_token": end_token} if "tokenizer" in file else {"eos_token_id": [1, unconstrained[4]]}
    )
    path = checkpoint_copy / f"{file}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    convert(str(checkpoint_copy), tmp_path / "store")
    answer = flashstream.load(tmp_path / "store").generate(PROMPT, max_tokens=9)
    assert read_token_ids(answer) == unconstrained[: unconstrained.index(unconstrained[4])]
    assert answer.finish_reason == "stop"


def test_kv_cache_is_reused_between_calls(store):
    model = flashstream.load(store())
    longer_prompt = [
        *PROMPT,
        *read_token_ids(model.generate(PROMPT, max_tokens=30, ignore_eos=True)),
        5,
        6,
    ]
    continuation = model.generate(longer_prompt, max_tokens=10)
    assert read_token_ids(continuation) == read_token_ids(
        flashstream.load(store()).generate(longer_prompt, max_tokens=10)
    )
    assert continuation.stats.reused_tokens == 39


def test_context_overflow_is_reported(store):
    model = tiny.load_streamed(store(), context=64)
    with pytest.raises(ContextError, match=r"65 tokens.*64"):
        model.generate(tiny.make_tokens(65))
    with pytest.raises(ContextError, match=r"about [\d,]{9} tokens.*64"):
        model.generate("z" * 5_000_000)
    answer = model.generate(tiny.make_tokens(60), ignore_eos=True)
    assert len(read_token_ids(answer)) == 5
    assert answer.finish_reason == "context"


@pytest.mark.parametrize("tokens", [[], [tiny.VOCAB_SIZE], [-1]])
def test_invalid_token_ids_are_rejected(store, tokens):
    with pytest.raises(FlashStreamError):
        flashstream.load(store()).logits(tokens)


def test_seeded_answers_are_the_same_in_concurrent_threads(store):
    model = tiny.load_streamed(store("granitemoe"), 0.3, context=256)

    def sample(seed):
        return read_token_ids(
            model.generate(PROMPT, max_tokens=30, ignore_eos=True, temperature=1, seed=seed)
        )

    expected = [sample(seed) for seed in range(3)]
    assert expected[0] != expected[1]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(sample, range(3))) == expected


def test_interrupted_pass_leaves_the_model_usable(store):
    model = tiny.load_streamed(store("granitemoe"), 0.3)
    expected = model.logits(PROMPT)

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.generate(tiny.make_tokens(40, seed=3), progress=interrupt).read()
    np.testing.assert_array_equal(model.logits(PROMPT), expected)
    model.close()
    with pytest.raises(FlashStreamError, match="closed"):
        model.logits(PROMPT)
