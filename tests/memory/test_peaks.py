"""The real peak of whole processes, at the smallest budgets that they accept."""

import http.client
import json
import random
import re
import signal
import string
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil
import pytest

from flashstream.utils.sizes import MIB

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the sizes were measured on Linux"),
]


def make_random_text(count):
    return "".join(random.Random(0).choices(string.ascii_lowercase + "  ", k=count))


def test_many_small_experts_stay_in_the_budget(run, smallest_budget, many_experts_store):
    command = ["generate", many_experts_store, "--prompt", make_random_text(400), "--context", 1024]
    budget = smallest_budget(*command)
    for _ in range(2):  # the second run starts with the experts that the first used
        result = run(*command, "--memory", f"{budget}M", "--max-tokens", 8, "--json")
        assert json.loads(result.stdout)["peak_memory_bytes"] <= budget * MIB


def test_a_draft_stays_in_the_budget(run, smallest_budget, drafted_store):
    command = ["generate", drafted_store, "--prompt", make_random_text(1500), "--context", 2048]
    budget = smallest_budget(*command) + 10
    sampling = ["--temperature", 1, "--top-p", 0.9, "--max-tokens", 24, "--ignore-eos"]
    result = run(*command, "--memory", f"{budget}M", *sampling, "--json")
    assert "drafts: model" in result.stderr
    assert 0.7 * budget * MIB < json.loads(result.stdout)["peak_memory_bytes"] <= budget * MIB


class ServerProcess:
    """A server's process, and the peak RSS of it and its children together."""

    def __init__(self, process):
        self.port = next(
            int(match[1]) for line in process.stderr if (match := re.search(r":(\d+)/v1", line))
        )
        self._process, self.peak = psutil.Process(process.pid), 0
        self.stopped = threading.Event()
        threading.Thread(target=self._sample_memory, daemon=True).start()

    def _sample_memory(self):
        while not self.stopped.wait(0.02):
            with suppress(psutil.Error):
                children = [
                    process for process in self._process.children() if self._has_started(process)
                ]
                sizes = (process.memory_info().rss for process in (self._process, *children))
                self.peak = max(self.peak, sum(sizes))

    def _has_started(self, child):
        """Until then, it reports its parent's memory as its own."""
        return child.cmdline() != self._process.cmdline()

    def send(self, path, **body):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=200)
        connection.request("POST", f"/v1/{path}", json.dumps(body))
        return closing(connection)

    def get_status(self, path, **body):
        with self.send(path, **body) as connection:
            response = connection.getresponse()
            response.read()
            return response.status

    def chat(self, content="Hello", schema=None, **body):
        if schema:
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        messages = [{"role": "user", "content": content}]
        return self.get_status("chat/completions", messages=messages, **{"max_tokens": 2} | body)


def send_large_requests(server):
    assert server.chat(make_random_text(1500), temperature=1, top_p=0.9) == 200
    code = "😀" + "".join(f"{' ' * 33}abc\n" for _ in range(50_000))
    assert server.chat(code, max_tokens=0) == 200
    assert server.get_status("completions", prompt=[300] * 260_000, n=16, max_tokens=0) == 200
    assert server.chat(metadata={"many": [{}] * 900_000}) == 413
    tools = [{"type": "custom", "name": f"t{n}"} for n in range(1000)]
    assert server.get_status("responses", input="a", tools=tools, max_output_tokens=0) == 200
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 10 * MIB}}
    with ThreadPoolExecutor(8) as clients:
        assert {*clients.map(lambda _: server.chat([image] * 4), range(8))} == {200}
    turns = [{"role": "user", "content": "a"}] * 5000
    assert server.get_status("messages/count_tokens", messages=turns) == 200

    names = [f"field_{n}" for n in range(2000)]
    wide = {"properties": {name: {"type": "string"} for name in names}, "required": names}
    with ThreadPoolExecutor() as clients:
        assert [*clients.map(lambda _: server.chat(schema=wide, n=16), range(2))] == [200, 200]
    assert server.chat(schema={"type": "string", "pattern": "^((a{999}){999}){999}$"}) == 400
    assert server.chat(make_random_text(1500), response_format={"type": "json_object"}) == 200
    scoring = {"echo": True, "logprobs": 20, "max_tokens": 0}
    assert server.get_status("completions", prompt=make_random_text(900), **scoring) == 200


def test_a_server_stays_in_the_budget_and_ends_its_streams(smallest_budget, drafted_store):
    arguments = ["serve", drafted_store, "--port", "0", "--context", "262144", "--no-draft"]
    budget = smallest_budget(*arguments)
    command = [sys.executable, "-P", "-m", "flashstream", *arguments, "--memory", f"{budget}M"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        server = ServerProcess(process)
        try:
            send_large_requests(server)
            endless = {"prompt": "a", "max_tokens": 200_000, "ignore_eos": True, "stream": True}
            with server.send("completions", **endless) as connection:
                stream = connection.getresponse()
                stream.readline()
                process.send_signal(signal.SIGTERM)
                *_, error, last = stream.read().decode().strip().split("\n\n")
            assert json.loads(error.removeprefix("data: "))["error"]["code"] == "shutting_down"
            assert (last, process.wait()) == ("data: [DONE]", 0)
        finally:
            server.stopped.set()
            process.kill()
    assert 0.6 * budget * MIB < server.peak <= budget * MIB
