"""A model in a forked child. The test runs in a subprocess that has none of torch's threads."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, sys, threading
import flashstream

store, ending = sys.argv[1:]
model, prompt = flashstream.load(store, threads=2, device="cpu"), list(range(2, 40))

def start_answer(model):
    return model.generate(prompt, max_tokens=8, ignore_eos=True)

def read_tokens(answer):
    answer.read()
    return answer.token_ids

expected, unfinished = read_tokens(start_answer(model)), start_answer(model)
next(unfinished)

in_pass, forked = threading.Event(), threading.Event()

def block_in_pass(*progress):
    in_pass.set()
    forked.wait()

other = model.generate(prompt[::-1], max_tokens=1, progress=block_in_pass)
thread = threading.Thread(target=other.read)
thread.start()
in_pass.wait()  # that thread now holds the model's lock

if os.fork() == 0:
    signal.alarm(100)
    actions = [lambda: start_answer(model), lambda: model.chat("a"), lambda: model.logits(prompt)]
    for action in (*actions, unfinished.read):
        try:
            action()
        except flashstream.FlashStreamError as error:
            print(error)
    if ending == "close":
        model.close()
    with flashstream.load(store, threads=2, device="cpu") as child_model:
        assert read_tokens(start_answer(child_model)) == expected
    sys.exit()

status = os.wait()[1]
forked.set()
thread.join()
assert status == 0
assert read_tokens(unfinished) == read_tokens(start_answer(model)) == expected
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="nothing forks here")
@pytest.mark.parametrize(("name", "ending"), [("llama", "close"), ("granitemoe", "exit")])
def test_forked_child_must_reload_and_parent_is_unaffected(store, name, ending):
    command = [sys.executable, "-P", "-W", "ignore", "-c", PROGRAM, store(name), ending]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("loaded before the process forked") == 4
