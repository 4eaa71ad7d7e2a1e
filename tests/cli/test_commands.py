import json
import os
import re
import signal
import subprocess
import sys

import pytest
import tiny

import flashstream
from flashstream.utils.sizes import parse_size
from flashstream.utils.terminal import escape_control_characters

STATS_PATTERN = r"tok/s, [\d.]+ MB read per token, cache hit rate \d+%"


@pytest.fixture(scope="module")
def large_store(store):
    """A store that does not fit in the smallest budget."""
    shape = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 4}
    return store("llama", "none", max_position_embeddings=4096, **shape)


def test_convert_then_generate(run, checkpoint):
    assert "q8 (the default)" in run("convert", checkpoint(), "out").stdout
    options = ["--prompt", "the fox", "--max-tokens", 9, "--ignore-eos"]
    report = json.loads(run("generate", "out", *options, "--json").stdout)
    assert (len(report["token_ids"]), bool(report["reasoning"])) == (9, False)
    keys = "prompt_tokens prefill_tok_s decode_tok_s first_token_s read_bytes peak_memory_bytes"
    assert all(report[name] > 0 for name in keys.split())
    raw = json.loads(run("generate", "out", *options, "--json", "--raw").stdout)
    assert raw["prompt_tokens"] == len(tiny.make_tokenizer().encode("the fox"))


@pytest.mark.peak_memory
def test_the_smallest_budget_holds_on_a_first_run(run, large_store, tmp_path):
    options = ["generate", large_store, "--prompt", "z" * 700, "--max-tokens", 20, "--json"]
    refusal = run(*options, "--memory", "50M")
    assert refusal.returncode == 1
    smallest = refusal.stderr.split()[-1]
    cold = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    report = json.loads(run(*options, "--memory", smallest, env=cold).stdout)
    assert report["peak_memory_bytes"] <= parse_size(smallest)
    assert report["decode_read_bytes"] > 0
    assert report["token_ids"] == json.loads(run(*options).stdout)["token_ids"]


def test_running_imports_no_heavy_library(store):
    script = (
        "import sys, flashstream; flashstream.load(sys.argv[1]).chat('a', max_tokens=2).read();"
        "print(*{'torch', 'transformers', 'numba', 'zarr'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, store()]).strip() == b""


def test_running_a_checkpoint_leaves_heavy_libraries_to_the_conversion(checkpoint, tmp_path):
    script = (
        "import sys; from flashstream.cli.app import app; app(standalone_mode=False);"
        "print(*{'torch', 'transformers', 'numba', 'zarr'} & set(sys.modules))"
    )
    options = ["--prompt", "a", "--max-tokens", "0", "--memory", "1G"]
    command = [sys.executable, "-c", script, "generate", checkpoint(), *options]
    assert subprocess.check_output(command, cwd=tmp_path).strip() == b""


def test_piped_chat_is_a_conversation(run, store):
    options = ["--max-tokens", 8, "--system", "be brief"]
    result = run("chat", store(), *options, input="\ufeffthe fox\r\n\r\nthe dog\r\n")
    model, messages = flashstream.load(store()), [{"role": "system", "content": "be brief"}]
    for line in ("the fox", "the dog"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": model.chat(messages, max_tokens=8).read()})
    expected = f"{messages[2]['content']}\n{messages[4]['content']}\n"
    assert result.stdout.splitlines() == expected.splitlines()
    assert len(re.findall(STATS_PATTERN, result.stderr)) == 2
    assert "context 256" in result.stderr


def test_chat_converts_a_checkpoint_once(run, checkpoint_copy):
    first, second = (run("chat", checkpoint_copy, "--max-tokens", 4, input="hi") for _ in range(2))
    assert (first.returncode, first.stdout) == (0, second.stdout)
    assert "Converting" in first.stderr
    assert "Converting" not in second.stderr
    (checkpoint_copy / "chat_template.jinja").unlink()
    third = run("chat", checkpoint_copy, "--max-tokens", 4, input="hi")
    assert "Converting" in third.stderr
    assert "no chat template" in third.stderr


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_ctrl_c_stops_the_answer_and_not_the_chat(large_store):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-m", "flashstream", "chat", large_store, "--max-tokens", "2000"]
    with subprocess.Popen(command, bufsize=0, **pipes) as chat:
        for _ in range(2):
            chat.stdin.write(b"the fox\n")
            chat.stdout.read(4096)
            chat.send_signal(signal.SIGINT)
            summary = next(line for line in chat.stderr if b"tok/s" in line)
            assert int(summary[1:].split()[0]) < 2000
            os.set_blocking(chat.stdout.fileno(), False)
            chat.stdout.read()
            os.set_blocking(chat.stdout.fileno(), True)
        chat.stdin.close()
        assert chat.wait(60) == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--memory", "lots"], "700M"),
        (["--context", 4], "context holds 4"),
        (["--top-p", 2], "top_p"),
        (["--raw", "--system", "x"], "--system"),
    ],
)
def test_invalid_options_get_one_clear_line(run, store, options, expected):
    result = run("generate", store(), "--prompt", "hello there", *options)
    assert (result.returncode, result.stdout) == (1, "")
    assert expected in result.stderr
    assert "Traceback" not in result.stderr


def test_control_characters_cannot_reach_a_terminal():
    assert escape_control_characters("a\x1b[2J\x9b\tb\r\n") == "a\\x1b[2J\\x9b\tb\n"


def test_a_checkpoints_refusal_names_a_budget_that_converts_and_runs(run, checkpoint_copy):
    options = ["chat", checkpoint_copy, "--context", 256, "--max-tokens", 2, "--memory"]
    expected = run(*options, "50M", input="").stderr.split()[-1]
    assert run(*options, expected, input="hi").returncode == 0
