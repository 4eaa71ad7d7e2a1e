import gc
import json
import sys

import pytest

from flashstream.cli.app import main
from flashstream.library import stores
from flashstream.library.job_process import run_job


@pytest.fixture
def cli(hub, monkeypatch, capsys):
    """Run a command and its jobs in this process. Return its output, or its error if `fails`."""

    def run_command(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["flashstream", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, run_command.notes = capsys.readouterr()
        assert bool(exit_info.value.code) == fails, run_command.notes
        return run_command.notes if fails else json.loads(out) if "--json" in arguments else out

    monkeypatch.setattr(stores, "run_in_subprocess", run_job)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # slow, with torch's objects in this process
    monkeypatch.setenv("COLUMNS", "200")
    return run_command


@pytest.fixture
def list_models(cli):
    return lambda: {model["name"]: model for model in cli("list", "--json")["models"]}


@pytest.fixture
def answer(cli):
    def generate_tokens(model, *options):
        flags = "--prompt", "the fox", "--max-tokens", 5, "--ignore-eos", "--json"
        return cli("generate", model, *flags, *options)["token_ids"]

    return generate_tokens
