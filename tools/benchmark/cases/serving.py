"""The server beside the command line, its reuse of prefixes, and its memory under load."""

import random
import shutil
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from flashstream.model import read_text
from flashstream.planning.kv_layout import KvLayout
from flashstream.planning.stored_model import StoredModel
from flashstream.store.buffers import PAGE_TOKENS
from flashstream.utils.sizes import MIB
from tools.benchmark.models import MEMORY_CAPS_MIB
from tools.benchmark.processes import BenchmarkError, Limits
from tools.benchmark.programs import Job
from tools.benchmark.protocols import PROTOCOLS, Tool, make_request_body, make_schema_fields
from tools.benchmark.report import Rows
from tools.benchmark.runner import PROMPTS, Runner, get_median
from tools.benchmark.server import MODEL_NAME, Server, run_server

TOKENS, CLIENTS, REQUESTS = 48, 4, 500


class StreamResult(NamedTuple):
    text: str
    request_time: float
    first_token_time: float
    last_token_time: float


def _stream_completion(server: Server, prompt: str, tokens: int = TOKENS) -> StreamResult:
    text, times = "", [time.perf_counter()]
    for chunk in server.client.completions.create(
        model=MODEL_NAME,
        prompt=prompt,
        max_tokens=tokens,
        stream=True,
        extra_body={"ignore_eos": True},
    ):
        text += chunk.choices[0].text
        times.append(time.perf_counter())
    return StreamResult(text, times[0], times[1], times[-1])


def _compute_decode_tok_s(answers: list[StreamResult]) -> float:
    """Return the combined rate of concurrent answers."""
    seconds = max(answer.last_token_time for answer in answers) - min(
        answer.first_token_time for answer in answers
    )
    return len(answers) * (TOKENS - 1) / seconds


def benchmark_clients(runner: Runner) -> Rows:
    store, cap = runner.models.get_store("dense"), MEMORY_CAPS_MIB["dense"]
    prompts = runner.models.apply_chat_template("dense", PROMPTS[:CLIENTS])
    job = Job(TOKENS, Limits(cap), draft=False)
    options, direct, sequential = ["--context", job.context, "--no-draft"], [], []
    for prompt in prompts:
        direct.append(runner.generate(store, job, prompt))
        with run_server(runner, store, cap, *options) as server:
            sequential.append(_stream_completion(server, prompt))

    page_bytes = KvLayout.from_architecture(
        StoredModel.open(store).architecture, kv_bits=16
    ).page_bytes
    larger = cap + (CLIENTS - 1) * job.context // PAGE_TOKENS * page_bytes // MIB
    with run_server(runner, store, larger, *options) as server, ThreadPoolExecutor(CLIENTS) as pool:
        concurrent, peak = (
            list(pool.map(partial(_stream_completion, server), prompts)),
            server.get_peak_mib(),
        )
    if (
        not [a.text for a in concurrent]
        == [a.text for a in sequential]
        == [d["text"] for d in direct]
    ):
        raise BenchmarkError("the server, or another client, changed an answer")

    one, four = (
        statistics.median(_compute_decode_tok_s([answer]) for answer in sequential),
        _compute_decode_tok_s(concurrent),
    )
    for case, speed, ratio in (
        (f"generate, {cap} MiB", get_median(direct), None),
        (f"One client, {cap} MiB", one, one / get_median(direct)),
        (f"Four clients, {larger} MiB (peak {peak})", four, four / one),
    ):
        yield {"Case": case, "tok/s": speed, "Over the row above": ratio}


def _time_first_token(server: Server, prompt: str) -> float:
    answer = _stream_completion(server, prompt, tokens=1)
    time.sleep(3)  # in which the prompt is saved
    return answer.first_token_time - answer.request_time


def benchmark_prefixes(runner: Runner) -> Rows:
    for model, cap in runner.caps.items():
        store, directory = runner.models.get_store(model), runner.make_scratch_path("prompts")
        text = read_text(StoredModel.open(store))
        prefix = text.decode(text.encode(runner.read_prose(12_000), 12_000)[:2000])
        prompts = [f"{prefix}\n\n{question}" for question in PROMPTS]
        options = ["--context", 2304, "--prompt-cache", directory]
        with run_server(runner, store, cap, *options) as server:
            first, again = (_time_first_token(server, prompt) for prompt in prompts[:2])
        with run_server(runner, store, cap, *options) as server:
            restarted = _time_first_token(server, prompts[2])
        shutil.rmtree(directory)
        yield {
            "Model": f"{model}, {cap} MiB",
            "First time, s": first,
            "Again": again,
            "After a restart": restarted,
        }


def _send_random_request(server: Server, seed: int) -> tuple[str, str]:
    """Return its protocol and outcome. Some requests are large, invalid or abandoned."""
    generator, protocol = random.Random(seed), PROTOCOLS[seed % len(PROTOCOLS)]
    words = " ".join(
        generator.choices(" ".join(PROMPTS).split(), k=generator.choice([3, 3, 9, 9, 30, 200]))
    )
    schema = {"type": "object", "properties": {f"k{seed}": {"type": "integer"}}}
    plain, stream = make_request_body(protocol, words, 4), {"stream": True}
    abandoned = make_request_body(protocol, words, 400) | stream
    bodies = [
        plain,
        plain | stream,
        plain | make_schema_fields(protocol, schema),
        make_request_body(protocol, words, 4, Tool("f", schema)),
        make_request_body(protocol, words, 24, Tool("f", schema)) | stream,
        abandoned,
        plain | {"temperature": -1},
        plain | {"junk": [{}] * 30_000},
        plain | {"user": "x" * 2_000_000},
        make_request_body(protocol, "a b " * 20_000, 4),
    ]
    if protocol == "chat/completions":
        bodies += [
            plain | {"n": 2, "temperature": 1},
            plain | {"logprobs": True, "top_logprobs": 20},
        ]
    body = generator.choice(bodies)
    counts = protocol == "messages" and body is not abandoned and generator.random() < 0.2
    with server.post(protocol + "/count_tokens" * counts, body) as response:
        if body is abandoned:
            return protocol, "Abandoned"
        response.read()
        return protocol, f"Status {response.status_code}"


def benchmark_load(runner: Runner) -> Rows:
    with run_server(
        runner, runner.models.get_store("moe"), MEMORY_CAPS_MIB["moe"], "--context", 2048
    ) as server:
        with ThreadPoolExecutor(8) as pool:
            outcomes = Counter(pool.map(partial(_send_random_request, server), range(REQUESTS)))
        kinds = sorted({kind for _, kind in outcomes})
        for protocol in PROTOCOLS:
            counts = {kind: outcomes[protocol, kind] for kind in kinds}
            yield {
                "Route": protocol,
                **counts,
                "Budget, MiB": MEMORY_CAPS_MIB["moe"],
                "Peak MiB": server.get_peak_mib(),
            }
