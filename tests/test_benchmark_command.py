"""Test the benchmarks' shared code. The cases themselves are too slow to run here."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

CLONE = Path(__file__).parents[1]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")


@pytest.fixture
def import_tool(monkeypatch):
    monkeypatch.syspath_prepend(CLONE)
    return lambda name: importlib.import_module(f"tools.benchmark.{name}")


def run_benchmark(*arguments):
    line = [sys.executable, "-m", "tools.benchmark", *map(str, arguments)]
    return subprocess.run(line, cwd=CLONE, capture_output=True, text=True)


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_every_listed_case_imports(import_tool):
    cases = import_tool("cases").CASES
    assert [line.split()[0] for line in run_benchmark("--list").stdout.splitlines()] == list(cases)
    assert all(callable(case.load()) for case in cases.values())


def test_a_missing_input_is_refused_before_any_case_runs(tmp_path):
    result = run_benchmark("decode", "quality", tmp_path / "work")
    assert result.returncode == 2 and "the case quality needs --text" in result.stderr
    assert not (tmp_path / "work").exists()
    assert "must be the WORK directory" in run_benchmark("decode", "prefill").stderr


def test_a_baseline_alternates_within_the_same_limits(import_tool, store, tmp_path, monkeypatch):
    runners, log = import_tool("runner"), tmp_path / "log"
    limiter = write_script(
        tmp_path / "limiter", f'echo "$3 $4 $5 $6 $7" >> "{log}"; shift 5; exec "$@"'
    )
    baseline = write_script(tmp_path / "python", f'exec "{sys.executable}" "$@"')
    cache = os.environ["FLASHSTREAM_CACHE"]
    monkeypatch.setenv("FLASHSTREAM_CACHE", cache)  # restored afterwards, as the runner changes it
    (tmp_path / "cache").symlink_to(cache)  # with the kernels that other tests have compiled
    runner = runners.Runner(runners.Settings(tmp_path, limiter, baseline=baseline))
    job = import_tool("programs").Job(
        3, import_tool("processes").Limits(4096, disk_mb_s=500), context=64
    )

    results = runner.compare_with_baseline(store(), job, ["one", "two"])

    current_line, baseline_line = (
        f"--disk 500 4096 {python} -P" for python in (sys.executable, baseline)
    )
    assert log.read_text().splitlines() == [
        current_line,
        baseline_line,
        baseline_line,
        current_line,
    ]
    assert results.make_columns()["Same tokens"] == "yes"
    results.baseline[1]["token_ids"][-1] += 1
    assert results.make_columns()["Same tokens"] == "NO"


def test_rows_with_other_columns_start_another_table(import_tool, capsys):
    report = import_tool("report")
    rows = [{"a": 1.23456, **report.make_peer_columns("peer", None, 2.0)}, {"a": None}]
    report.print_tables([*rows, {"a": 1411.2, **report.make_peer_columns("peer", 4.0, 2.0)}])
    assert capsys.readouterr().out.split("\n\n") == [
        "\n| a |\n| --- |\n| 1.23 |\n|  |",
        "| a | peer | Over peer |\n| --- | --- | --- |\n| 1,411 | 4 | 0.5 |\n",
    ]


def test_the_synthetic_mixture_walks_its_cycle_and_reuses_experts(import_tool, tmp_path):
    import flashstream
    from flashstream.checkpoint.convert import convert
    from tools import synthetic_gguf, synthetic_routing

    shape = synthetic_routing.Shape(layer_count=2, expert_count=64, top_k=4, neuron_count=256)
    convert(str(synthetic_gguf.write_moe(tmp_path / "m.gguf", shape)), tmp_path / "store")
    with flashstream.load(tmp_path / "store", draft=False) as model:
        answer = model.generate([1500], max_tokens=100, temperature=0)
        answer.read()
        counts = sorted(model.decoder.weights.experts.usage_counts)
    assert answer.token_ids == [*range(1501, 1601)]
    assert sum(counts[-len(counts) // 4 :]) > 0.65 * sum(counts)
