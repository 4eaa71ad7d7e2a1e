"""A tool's round trip through agent frameworks and Codex, each left at its defaults."""

import asyncio
import json
import os
import shutil
import subprocess

import chat_templates as t
import openai
import pydantic
import pytest
from scripting import script_replies

ARGUMENTS = '{"a": 2, "v": "3.10"}'
ADD = f'<tool_call>{{"name": "add", "arguments": {ARGUMENTS}}}</tool_call>'
TAGS = "<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=v>\n3.10\n</parameter>\n"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
# A template, a reply that calls, and how an answer starts.
FORMS = {
    "reasoning": (t.AGENT, f"<think>Hm.</think>{ADD}", "<think>Hm.</think>"),
    "tags": (t.TAGS, f"<tool_call>\n{TAGS}</function>\n</tool_call>", ""),
    "old mistral": (
        t.OLD_MISTRAL,
        f'[TOOL_CALLS][{{"name": "add", "arguments": {ARGUMENTS}}}]',
        "",
    ),
    "gpt-oss": (
        t.CHANNELS,
        f"{ANALYSIS}commentary to=functions.add <|constrain|>json<|message|>{ARGUMENTS}",
        f"{ANALYSIS}final<|message|>",
    ),
}


@pytest.fixture(scope="module")
def served_store(marker_store):
    return marker_store


@pytest.fixture(autouse=True)
def configure_client_environment(client, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", str(client.base_url))
    monkeypatch.setenv("ANTHROPIC_BASE_URL", str(client.base_url).removesuffix("/v1/"))
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "unused")
    client.log.clear()


class Total(pydantic.BaseModel):
    total: int


def create_add_tool(received_arguments):
    def add(a: int, v: str | None) -> int:
        """Adds."""
        received_arguments.append({"a": a, "v": v})
        return 5

    return add


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("route", ["responses", "chat/completions"])
def test_openai_agents_sdk_completes_a_tool_round_trip(client, route, form, stream):
    import agents

    (template, call_reply, answer_prefix), received_arguments = FORMS[form], []

    async def run():
        async with openai.AsyncOpenAI() as connection:
            chat = {"model": agents.OpenAIChatCompletionsModel("tiny", connection)}
            agent = agents.Agent(
                name="adder",
                instructions="Add.",
                tools=[agents.function_tool(create_add_tool(received_arguments))],
                output_type=Total,
                **({} if route == "responses" else chat),
            )
            agents.set_default_openai_client(connection, use_for_tracing=False)
            if not stream:
                return await agents.Runner.run(agent, "Hi")
            result = agents.Runner.run_streamed(agent, "Hi")
            async for _ in result.stream_events():
                pass
            return result

    agents.set_tracing_disabled(True)  # it would be sent to OpenAI
    with script_replies(
        client.served, template, call_reply, answer_prefix + '{"total": 5}'
    ) as prompts:
        assert asyncio.run(run()).final_output == Total(total=5)
    assert received_arguments == [json.loads(ARGUMENTS)]
    assert f"POST /v1/{route} 200" in client.log[-1]
    if form == "reasoning" and route == "responses":
        assert prompts[1].startswith(prompts[0] + call_reply)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("output", ["text", "tool", "native"])
@pytest.mark.parametrize(
    ("name", "route"),
    [
        ("openai:gpt-5.2", "responses"),
        ("openai-chat:tiny", "chat/completions"),
        ("anthropic:claude-sonnet-4-5", "messages"),
    ],
)
def test_pydantic_ai_completes_a_tool_round_trip(client, name, route, output, stream):
    import pydantic_ai

    result = '<tool_call>\n{"name": "final_result", "arguments": {"total": 5}}\n</tool_call>'
    output_type, final_reply, expected = {
        "text": (str, "<think>Hm.</think>Five.", "Five."),
        "tool": (Total, result, Total(total=5)),
        "native": (pydantic_ai.NativeOutput(Total), '{"total": 5}', Total(total=5)),
    }[output]
    received_arguments = []

    async def run():
        async with pydantic_ai.Agent(
            name, tools=[create_add_tool(received_arguments)], output_type=output_type
        ) as agent:
            if not stream:
                return (await agent.run("Hi")).output
            async with agent.run_stream("Hi") as streamed:
                return await streamed.get_output()

    call_reply = ADD if output == "tool" else f"<think>Hm.</think>{ADD}"
    with script_replies(client.served, t.AGENT, call_reply, final_reply) as prompts:
        assert asyncio.run(run()) == expected
    assert received_arguments == [json.loads(ARGUMENTS)]
    assert f"POST /v1/{route} 200" in client.log[-1]
    assert prompts[1].startswith(prompts[0] + call_reply)


CODEX_CONFIG = """
model_provider = "flashstream"
model_context_window = 65536
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", metrics_exporter = "none", trace_exporter = "none" }}
features = {{ plugins = false, remote_plugin = false, apps = false, statsig_gates = false }}
model_providers.flashstream = {{ name = "FlashStream", base_url = "{url}" }}
"""


@pytest.mark.skipif(not shutil.which("codex"), reason="needs Codex CLI on the PATH")
@pytest.mark.parametrize(
    ("options", "call"),
    [
        (["--model", "tiny"], {"name": "exec_command", "arguments": {"cmd": "expr 6000 + 789"}}),
        ([], {"name": "exec", "arguments": {"input": 'text("sum " + (6000 + 789));'}}),
    ],
    ids=["function", "custom tool"],
)
def test_codex_completes_a_tool_round_trip(client, tmp_path, options, call):
    (tmp_path / "config.toml").write_text(CODEX_CONFIG.format(url=client.base_url))
    call_reply = f"<think>Hm.</think>So.\n<tool_call>{json.dumps(call)}</tool_call>"
    command = [shutil.which("codex"), "exec", "--skip-git-repo-check", *options]
    command += ["--sandbox", "danger-full-access", "Add."]  # a container may allow no sandbox
    with script_replies(client.served, t.AGENT, call_reply, "It is done.") as prompts:
        process = subprocess.run(
            command,
            cwd=tmp_path,
            env={"PATH": os.environ["PATH"], "HOME": str(tmp_path), "CODEX_HOME": str(tmp_path)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
        )
    assert (process.returncode, process.stdout) == (0, "It is done.\n"), process.stderr
    assert prompts[1].startswith(prompts[0] + call_reply)
    assert "6789" in prompts[1].removeprefix(prompts[0])
