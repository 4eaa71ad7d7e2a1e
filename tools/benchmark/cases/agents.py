"""The server as agents use it: its three protocols side by side, and a run of ten turns."""

import json
import statistics
import time
from collections import defaultdict, deque
from operator import truediv

from flashstream.model import read_text
from flashstream.planning.stored_model import StoredModel
from tools.benchmark.models import MEMORY_CAPS_MIB
from tools.benchmark.processes import BenchmarkError
from tools.benchmark.protocols import PROTOCOLS, Tool, make_request_body, parse_streamed_text
from tools.benchmark.report import Rows
from tools.benchmark.runner import PROMPTS, Runner
from tools.benchmark.server import MODEL_NAME, Server, run_server

TOKENS, TURNS, SYSTEM_TOKENS = 64, 10, 10_000
# Too long for the tokens that are allowed, so that every answer is one call of the same length.
_FILE = {"type": "string", "minLength": 4000}
WRITE = Tool("write", {"type": "object", "properties": {"text": _FILE}, "required": ["text"]})
_PATH = {"type": "string", "maxLength": 40}
READ = Tool("read_file", {"type": "object", "properties": {"path": _PATH}, "required": ["path"]})
# The small model has all its weights in RAM, where a protocol's own work weighs most. Its
# answers are so short that it takes more repeats to see through the noise.
SETTINGS = (
    ("moe", MEMORY_CAPS_MIB["moe"], None, 1),
    ("small", 700, None, 4),
    ("small", 700, WRITE, 4),
)


def _time_request(server: Server, protocol: str, body: dict) -> tuple[float, str]:
    """The events are decoded afterwards: the client shares the cores with the model."""
    started = time.perf_counter()
    with server.post(protocol, body | {"stream": True}) as response:
        events = response.read()
    return time.perf_counter() - started, parse_streamed_text(events)


def _time_protocols(
    server: Server, prompts: list[str], tool: Tool | None
) -> dict[str, list[float]]:
    """Send each prompt through every protocol, in rotating order."""
    seconds, order = defaultdict(list), deque(PROTOCOLS)
    extra = {} if tool else {"ignore_eos": True}
    for prompt in prompts:
        _time_request(
            server, order[0], make_request_body(order[0], prompt, 1, tool)
        )  # reads the prompt
        texts = set()
        for name in order:
            duration_s, text = _time_request(
                server, name, make_request_body(name, prompt, TOKENS, tool) | extra
            )
            seconds[name].append(duration_s)
            texts.add(text)
        if len(texts) > 1 or not text:
            raise BenchmarkError(f"the protocols gave different answers: {texts}")
        order.rotate()
    return seconds


def benchmark_protocols(runner: Runner) -> Rows:
    for model, mib, tool, repeats in SETTINGS:
        options = ["--context", 1024, "--no-draft"]
        with run_server(runner, runner.models.get_store(model), mib, *options) as server:
            seconds = _time_protocols(server, PROMPTS * repeats * runner.settings.rounds, tool)
        chat = seconds.pop("chat/completions")
        row = {"Model": f"{model}, {mib} MiB", "Answer": "a call" if tool else "text"}
        row["Chat, tok/s"] = TOKENS / statistics.median(chat)
        for name, protocol_times in seconds.items():
            row[f"{name} over chat"] = (
                f"{statistics.median(map(truediv, chat, protocol_times)):.3f}"
            )
        yield row


def benchmark_turns(runner: Runner) -> Rows:
    store = runner.models.get_store("moe")
    text = read_text(StoredModel.open(store))
    prose = text.encode(runner.read_prose(80_000), 80_000)
    messages = [
        {"role": "system", "content": text.decode(prose[:SYSTEM_TOKENS])},
        {"role": "user", "content": "Read the files of this project, one after another."},
    ]
    tools, computed_tokens = [READ.chat_definition], 0
    with run_server(runner, store, 2 * MEMORY_CAPS_MIB["moe"], "--context", 12_288) as server:
        for turn in range(TURNS):
            started = time.perf_counter()
            completion = server.client.chat.completions.create(
                model=MODEL_NAME, messages=messages, tools=tools, tool_choice="required"
            )
            reply, usage = completion.choices[0].message, completion.usage
            reused = usage.prompt_tokens_details.cached_tokens
            yield {
                "Turn": turn + 1,
                "Prompt": usage.prompt_tokens,
                "Reused": reused,
                "Of the last turn's tokens": f"{reused / computed_tokens:.2%}"
                if computed_tokens
                else None,
                "Seconds": time.perf_counter() - started,
            }
            computed_tokens, start = (
                usage.total_tokens - 1,
                SYSTEM_TOKENS + 100 * turn,
            )  # but its end token
            result = json.dumps(text.decode(prose[start : start + 100]))
            call_id = reply.tool_calls[0].id
            messages += [reply, {"role": "tool", "tool_call_id": call_id, "content": result}]
