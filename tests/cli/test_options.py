"""Each shared option reaches the model, from every command that has it."""

from pathlib import Path
from unittest import mock

import pytest

from flashstream.cli import running
from flashstream.cli.app import app

LOAD_FLAGS = "--memory 1G --context 64 --threads 3 --max-kl 0.1 --no-draft --kv-bits 8"
EXPECTED_LOAD = {"context": 64, "threads": 3, "max_kl": 0.1, "draft": False, "kv_bits": 8}
SAMPLING_FLAGS = (
    "--temperature 0.5 --top-p 0.9 --top-k 7 --min-p 0.1 --repetition-penalty 1.5 --seed 4"
)
EXPECTED_SAMPLING = {
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 7,
    "min_p": 0.1,
    "repetition_penalty": 1.5,
    "seed": 4,
}


class StopCommand(Exception):
    """Ends a command where the test has seen enough."""


@pytest.fixture
def capture_load(store, monkeypatch):
    """Run a command, and return the mock that replaced `load`."""
    load = mock.Mock()
    load.return_value.resolve_sampling.side_effect = StopCommand
    monkeypatch.setattr("flashstream.chat.chat_model.ChatModel", load)
    monkeypatch.setattr("flashstream.cli.chat.format_banner", mock.Mock(side_effect=StopCommand))
    monkeypatch.setattr("flashstream.measure.bandwidth.measure_disk", lambda store: [None])

    def run_command(line):
        with pytest.raises(StopCommand):
            app([*line.split(), str(store())], standalone_mode=False)
        return load

    return run_command


@pytest.mark.parametrize("command", ["chat", "generate --prompt a", "serve --port 0"])
def test_the_commands_that_answer_pass_on_every_option(capture_load, store, command):
    gpu_and_cache = "--device cuda --vram 2G --prompt-cache kept --prompt-cache-size 1M"
    load = capture_load(f"{command} {LOAD_FLAGS} {gpu_and_cache} {SAMPLING_FLAGS}")
    assert load.call_args.args == (store(), "1G")
    extra_options = {
        "device": "cuda",
        "vram": "2G",
        "prompt_cache": Path("kept"),
        "prompt_cache_size": "1M",
    }
    assert (EXPECTED_LOAD | extra_options).items() <= load.call_args.kwargs.items()
    load.return_value.resolve_sampling.assert_called_once_with(**EXPECTED_SAMPLING)


def test_defaults_and_the_environment(capture_load, store, monkeypatch):
    monkeypatch.setenv("FLASHSTREAM_DEVICE", "cuda")
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    load = capture_load("chat")
    assert load.call_args.args == (store(), None)
    defaults = {"context": None, "max_kl": 0.005, "draft": True, "kv_bits": 16, "device": "cuda"}
    assert defaults.items() <= load.call_args.kwargs.items()
    assert load.call_args.kwargs["reserve"].fixed_bytes == running.TERMINAL_BYTES
    assert capture_load("chat --exact").call_args.kwargs["max_kl"] == 0


def test_bench_loads_the_same_way_but_on_the_cpu(capture_load, monkeypatch):
    monkeypatch.setenv("FLASHSTREAM_DEVICE", "cuda")
    loaded = capture_load(f"bench {LOAD_FLAGS}").call_args.kwargs
    assert (EXPECTED_LOAD | {"device": "cpu"}).items() <= loaded.items()
