"""Conventions of command-line programs, and options of the Python API."""

import io
import json
import os
import sys
from importlib.metadata import version

import chat_templates
import jsonschema
import pytest

import flashstream
from flashstream.cli.history import MAX_HISTORY_BYTES, open_input_history

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
SCHEMA["additionalProperties"] = False
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}


@pytest.fixture
def pipe(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_piped_text_follows_a_prompt_that_is_an_argument(cli, store, pipe):
    def generate_tokens(*arguments, piped):
        pipe(piped)
        report = cli("generate", store(), *arguments, "--max-tokens", 3, "--ignore-eos", "--json")
        return report["prompt_tokens"], report["token_ids"]

    expected = generate_tokens("--prompt", "Explain\n\nthe 狐\n", piped=b"left alone")
    assert sys.stdin.read() == "left alone"
    assert generate_tokens("Explain", piped="\ufeffthe 狐\r\n".encode()) == expected
    assert generate_tokens(piped="Explain\n\nthe 狐\n".encode()) == expected
    assert generate_tokens("Explain\n\nthe 狐\n", piped=b"") == expected
    for data, message in ((b"", "no prompt"), ("a".encode("utf-16"), "UTF-16")):
        pipe(data)
        assert message in cli("generate", store(), fails=True)


def test_version_help_and_completion(cli, hub, checkpoint, run):
    assert cli("--version").split() == ["flashstream", version("flashstream")]
    assert all(words in cli("-h") for words in ("a store:", "flashstream chat", "--install-comp"))
    assert "--quant" in cli("pull", "-h")
    hub.publish("acme/tiny", checkpoint())
    cli("pull", "acme/tiny")
    environment = {"_FLASHSTREAM_COMPLETE": "complete_bash", "COMP_WORDS": "flashstream chat ac"}
    assert run(env=os.environ | environment | {"COMP_CWORD": "2"}).stdout.split() == ["acme/tiny"]


@pytest.mark.parametrize("exit_command", ["/bye", " /exit "])
def test_an_exit_command_ends_the_chat(cli, store, pipe, exit_command):
    pipe(f"the fox\n/think off\n{exit_command}\nthe dog\n".encode())
    cli("chat", store(), "--max-tokens", 2)
    assert cli.notes.count("tok/s") == 1 and "Thinking is off" in cli.notes


def test_history_is_persistent_private_and_bounded(cli, tmp_path, monkeypatch):
    for line in ("x" * MAX_HISTORY_BYTES, "first\nof two lines", " a secret", "狐"):
        open_input_history().store_string(line)
    assert list(open_input_history().load_history_strings()) == ["狐", "first\nof two lines"]
    assert os.name != "posix" or (tmp_path / "cache/history").stat().st_mode & 0o777 == 0o600
    monkeypatch.setenv("FLASHSTREAM_HISTORY", "0")
    assert not list(open_input_history().load_history_strings())


def test_thinking_can_be_switched_off(store, monkeypatch):
    with flashstream.load(store()) as model:
        monkeypatch.setitem(model.text._config, "chat_template", chat_templates.THINKING)
        messages = [{"role": "user", "content": "Hi"}]
        default, off = (
            model.text.decode(model.encode_chat(messages, thinking)) for thinking in (None, False)
        )
        assert "</think>" in off and "</think>" not in default
        lengths = [
            model.chat(messages, thinking=False, stop=stop).stats.prompt_tokens
            for stop in (None, "x")
        ]
        assert lengths == [len(model.encode_chat(messages, False))] * 2


def test_python_takes_a_system_message_and_stop_strings(store):
    options = {"max_tokens": 20, "ignore_eos": True, "temperature": 0.9, "seed": 3}
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    with flashstream.load(store()) as model:
        (plain := model.chat(messages, **options)).read()
        assert model.chat("Hi", system="Be brief", **options).read() == plain.text
        (unstopped := model.chat(messages, stop=["no such text"], **options)).read()
        assert (unstopped.token_ids, unstopped.finish_reason) == (plain.token_ids, "length")
        stop = next(character for character in plain.text[5:] if character.isalpha())
        stopped = model.chat(messages, stop=stop, **options)
        assert (stopped.read(), stopped.finish_reason) == (plain.text.partition(stop)[0], "stop")
        with pytest.raises(flashstream.FlashStreamError, match="system message already"):
            model.chat(messages, system="Again")


def test_a_schema_is_followed_within_a_budget_that_the_context_had_filled(store):
    with flashstream.load(store(max_position_embeddings=1 << 20), "300M") as model:
        before = model.context
        answer = model.chat("Hi", response_format=FORMAT, max_tokens=200)
        jsonschema.validate(json.loads(answer.read()), SCHEMA)
        assert before / 4 < model.context < before
        assert model.decoder.memory.reserved_bytes > 50 << 20
