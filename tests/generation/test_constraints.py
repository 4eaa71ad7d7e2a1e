"""The constraints in generation_config.json, against transformers' `generate`."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
import transformers

import flashstream
from flashstream.checkpoint.convert import convert
from flashstream.checkpoint.gguf.vocabulary import read_vocabulary
from flashstream.checkpoint.tokenizer.text_config import read_text_config
from flashstream.generation.sampling import Sampler
from flashstream.sampling_settings import SamplingConstraints, SamplingParams
from flashstream.store.manifest import WEIGHTS, read_manifest, write_manifest

PROMPT, MAX_TOKENS = tiny.make_tokens(12), 24


def generate_with_transformers(directory):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    output = model.generate(torch.tensor([PROMPT]), max_new_tokens=MAX_TOKENS)[0, len(PROMPT) :]
    end_token = model.generation_config.eos_token_id
    return [token for token in output.tolist() if token != end_token]


def write_generation_config(directory, **settings):
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": 1, **settings}))


@pytest.fixture(scope="module")
def unconstrained(checkpoint):
    return generate_with_transformers(checkpoint())


@pytest.fixture(scope="module")
def shared_checkpoint(checkpoint, tmp_path_factory):
    return shutil.copytree(checkpoint(), tmp_path_factory.mktemp("constraints") / "model")


@pytest.fixture(scope="module")
def shared_model(store):
    with flashstream.load(store("llama", "none")) as model:
        yield model


@pytest.mark.parametrize(
    "create_settings",
    [
        lambda tokens: {"suppress_tokens": [*tokens[2:6], -1, 10**6]},
        lambda tokens: {"begin_suppress_tokens": tokens[:2]},
        lambda tokens: {"bad_words_ids": [tokens[3:6], [tokens[9]], [1]]},
        lambda tokens: {
            "sequence_bias": [[tokens[1:3], -9.0], [[7], 2.0]],
            "repetition_penalty": 2.0,
        },
        lambda tokens: {"no_repeat_ngram_size": 1, "sequence_bias": [[[7], 99.0]]},
        lambda tokens: {"no_repeat_ngram_size": 3, "sequence_bias": [[[7], 99.0]]},
        lambda tokens: {"min_length": 17, "sequence_bias": [[[1], 99.0]]},
        lambda tokens: {"min_new_tokens": 3, "min_length": 30, "sequence_bias": [[[1], 99.0]]},
        lambda tokens: {"exponential_decay_length_penalty": [4, 1.8]},
    ],
)
def test_greedy_answers_equal_transformers(
    shared_checkpoint, shared_model, unconstrained, create_settings
):
    write_generation_config(shared_checkpoint, **create_settings(unconstrained))
    expected = generate_with_transformers(shared_checkpoint)
    with mock.patch.dict(shared_model.info, text=read_text_config(shared_checkpoint, {})[1]):
        answer = shared_model.generate(PROMPT, max_tokens=MAX_TOKENS)
    answer.read()
    assert answer.token_ids == expected != unconstrained


def test_suppression_applies_with_a_draft_model_and_to_the_servers_sampler(
    checkpoint_copy, checkpoint, tmp_path
):
    write_generation_config(checkpoint_copy, suppress_tokens=[*range(200)])
    convert(str(checkpoint_copy), tmp_path / "store", draft=str(checkpoint()))
    with flashstream.load(tmp_path / "store") as model:
        assert model.drafting == "model"
        for options in ({}, {"temperature": 1.5}, {"stop": ["\0\0"]}):
            answer = model.chat("the fox", max_tokens=40, **options)
            answer.read()
            assert min(answer.token_ids) >= 200


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_grammar_takes_precedence_over_suppression(temperature):
    settings = SamplingParams(
        temperature=temperature, constraints=SamplingConstraints(suppress_tokens=[0, 1])
    )
    assert Sampler(settings)(np.array([-1e30, 0, -1e30], np.float32), [0]) == 1


def test_a_gguf_names_its_suppressed_tokens():
    setup = read_vocabulary({"tokenizer.ggml.suppress_tokens": [5, 7]}, "m.gguf")[1]
    assert (setup["constraints"], setup["unused_settings"]) == ({"suppress_tokens": [5, 7]}, [])


def test_an_older_store_that_lacks_the_token_ids_is_reported(store_copy):
    parts, messages = read_manifest(store_copy), []
    del parts[WEIGHTS].info["text"]["constraints"]
    parts[WEIGHTS].info["text"]["unused_settings"] = ["num_beams", "suppress_tokens"]
    write_manifest(store_copy, parts)
    with flashstream.load(store_copy, notify=messages.append) as model:
        assert model.generate(PROMPT, max_tokens=2).read()
    assert any("lacks the checkpoint's suppress_tokens." in message for message in messages)
