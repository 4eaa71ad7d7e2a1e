"""An invalid argument of the Python API raises an error that names its parameter."""

import re

import numpy as np
import pytest
import torch

import flashstream
from flashstream import FlashStreamError

MESSAGE = {"role": "user", "content": "Hello"}


@pytest.fixture(scope="module")
def model(store):
    with flashstream.load(store()) as model:
        yield model


@pytest.mark.parametrize(("method", "name"), [("generate", "prompt"), ("logits", "token_ids")])
@pytest.mark.parametrize(
    "value",
    [
        *(["a", "b"], [[5, 6], [7, 8]], [MESSAGE], [1.5], [], [-1], b"ab", None, 5, {5, 6}),
        *({"input_ids": [5]}, iter([5]), np.ones((1, 3), int), np.array(5), torch.ones(2)),
    ],
)
def test_invalid_token_ids_are_rejected(model, method, name, value):
    with pytest.raises(FlashStreamError, match=name):
        getattr(model, method)(value)


@pytest.mark.parametrize("text", ["text", "long " * 999])
def test_logits_rejects_text(model, text):
    with pytest.raises(FlashStreamError, match="token_ids must be one flat list"):
        model.logits(text)


@pytest.mark.parametrize("value", [(5, 6), range(5, 7), np.array([5, 6]), torch.tensor([5, 6])])
def test_any_flat_sequence_of_integers_is_accepted(model, value):
    np.testing.assert_array_equal(model.logits(value), model.logits([5, 6]))


@pytest.mark.parametrize("options", [{}, {"system": "Be brief."}, {"stop": ["."]}])
@pytest.mark.parametrize(
    ("messages", "name"),
    [
        ([[MESSAGE], [MESSAGE]], "messages[0] must"),
        ([MESSAGE, "b"], "messages[1] must"),
        ([{"content": "Hello"}], "messages[0]['role'] must"),
        ([{"role": "user", "content": 5}], "messages[0]['content'] must"),
        (MESSAGE, "messages must"),
        (None, "messages must"),
        ([], "messages is empty"),
    ],
)
def test_invalid_messages_are_rejected(model, messages, name, options):
    with pytest.raises(FlashStreamError, match=re.escape(name)):
        model.chat(messages, **options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 2.5),
        ("temperature", "0.7"),
        ("top_k", 0.5),
        ("seed", "1"),
        ("max_new_tokens", 5),
        ("system", ["a"]),
        ("thinking", "off"),
    ],
)
def test_invalid_options_are_rejected(model, name, value):
    for method in (model.generate, model.chat):
        with pytest.raises(FlashStreamError, match=f"^{name} "):
            method("Hello", **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("store", None),
        ("memory", 1e9),
        ("context", "4096"),
        ("threads", 1.5),
        ("prompt_cache", True),
    ],
)
def test_invalid_load_arguments_are_rejected(store, name, value):
    with pytest.raises(FlashStreamError, match=f"^{name} must"):
        flashstream.load(**{"store": store(), name: value})
