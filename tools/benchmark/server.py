"""`flashstream serve` in a process of its own, for as long as a case needs it."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2
import openai
import psutil

from tools.benchmark.processes import BenchmarkError, Limits
from tools.benchmark.programs import FLASHSTREAM, THREADS
from tools.benchmark.runner import Runner

MODEL_NAME = "m"


@dataclass(frozen=True)
class Server:
    client: openai.OpenAI
    http: httpx2.Client
    pid: int

    @contextmanager
    def post(self, route: str, body: dict) -> Iterator[httpx2.Response]:
        """Yield the response before its body is read."""
        with self.http.stream("POST", route, json=body) as response:
            yield response

    def get_peak_mib(self) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) // 1024


@contextmanager
def run_server(runner: Runner, store: Path, mib: int, *options: object) -> Iterator[Server]:
    command = [
        *FLASHSTREAM.make_command("serve", store, "--port", 0, "--name", MODEL_NAME),
        *options,
    ]
    command += ["--memory", f"{mib}M", "--threads", THREADS, "--device", "cpu"]
    arguments, log = runner.prepare_command(command, store, Limits(mib)), ""
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as limiter:
        for line in limiter.stderr:
            if line.startswith("Serving"):
                break
            log += line
        else:
            raise BenchmarkError(f"the server did not start:\n{log[-2000:]}")
        # A limiter may start the server as its child, or become it.
        process = [psutil.Process(limiter.pid), *psutil.Process(limiter.pid).children(True)][-1]
        try:
            client = openai.OpenAI(base_url=line.split()[-1], api_key="none", max_retries=0)
            with httpx2.Client(base_url=client.base_url, timeout=None, trust_env=False) as http:
                yield Server(client, http, process.pid)
        finally:
            process.terminate()
