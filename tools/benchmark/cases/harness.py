"""lm-evaluation-harness, through the server and through transformers, on a local task."""

import json
import shutil
import sys
from pathlib import Path

from tools.benchmark.processes import run_command
from tools.benchmark.report import Rows
from tools.benchmark.runner import Runner
from tools.benchmark.server import MODEL_NAME, run_server

ITEMS, START_WORDS, ENDING_WORDS = 40, 20, 4


def _write_task(directory: Path, text: str) -> None:
    """Which of three endings continues a line? The wrong ones are other lines'."""
    lines = [line.split() for line in text.splitlines() if len(line) > 300][:ITEMS]
    endings = [" ".join(words[START_WORDS:][:ENDING_WORDS]) for words in lines]
    directory.mkdir()
    with (directory / "data.jsonl").open("w") as file:
        for index, words in enumerate(lines):
            choices = [endings[index - shift] for shift in (0, 7, 19)]
            print(
                json.dumps({"start": " ".join(words[:START_WORDS]), "endings": choices}), file=file
            )
    task = {
        "task": "endings",
        "dataset_path": "json",
        "output_type": "multiple_choice",
        "dataset_kwargs": {"data_files": {"test": str(directory / "data.jsonl")}},
        "test_split": "test",
        "doc_to_text": "start",
        "doc_to_choice": "endings",
        "doc_to_target": 0,
    }
    (directory / "endings.yaml").write_text(json.dumps(task))


def _run_harness(task: Path, backend: str, arguments: str) -> tuple[float, list[float]]:
    """Return the accuracy, and every ending's log-likelihood."""
    shutil.rmtree(output_directory := task / "out", ignore_errors=True)
    command = [sys.executable, "-P", "-m", "lm_eval", "--model", backend, "--model_args", arguments]
    command += ["--device", "cpu", "--tasks", "endings", "--include_path", task]
    run_command([*command, "--log_samples", "-o", output_directory])
    samples = list(
        map(json.loads, next(output_directory.rglob("samples*")).read_text().splitlines())
    )
    scores = [float(response[0]) for sample in samples for response in sample["filtered_resps"]]
    return sum(sample["acc"] for sample in samples) / len(samples), scores


def benchmark_harness(runner: Runner) -> Rows:
    task, source = runner.make_scratch_path("task"), runner.models.get_checkpoint("small")
    _write_task(task, runner.read_prose())
    reference_accuracy, reference_scores = _run_harness(
        task, "hf", f"pretrained={source},dtype=float32"
    )
    with run_server(runner, runner.models.get_store("small", "none"), 600) as server:
        url = f"{server.client.base_url}completions"
        arguments = f"model={MODEL_NAME},tokenizer={source},base_url={url}"
        accuracy, scores = _run_harness(task, "local-completions", arguments)
    differences = (abs(a - b) for a, b in zip(scores, reference_scores, strict=True))
    yield {
        "Accuracy: server": accuracy,
        "Accuracy: transformers": reference_accuracy,
        "Largest difference of a log-likelihood": max(differences),
    }
