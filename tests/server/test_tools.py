"""Tools, reasoning and stop strings in each family's form, over a real socket."""

import json

import chat_templates as t
import jsonschema
import pytest
from call_samples import SAMPLES
from scripting import script_replies

from flashstream.cli.chat import show_answer
from flashstream.utils.terminal import ProgressBar

SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"$ref": "#/$defs/small"},
        "v": {"anyOf": [{"type": "string", "pattern": r"^\d\.\d{1,2}$"}, {"type": "null"}]},
        "on": {"type": "boolean"},
    },
    "required": ["a", "v"],
    "additionalProperties": False,
    "$defs": {"small": {"enum": [1, 2]}},
}
VALUES = {"a": 2, "v": "3.10"}
ARGUMENTS = json.dumps(VALUES)
JSON = f'{{"name": "add", "arguments": {ARGUMENTS}}}'
FUNCTION = "<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=v>\n3.10\n</parameter>\n"
FUNCTION += "</function>"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
TO_ADD = "<|channel|>commentary to=functions.add"
# A template, its model's reasoning, the opener of a call, and the rest of that call.
FORMS = {
    "hermes": (t.HERMES, "<think>Hm.</think>", "<tool_call>", f"\n{JSON}\n</tool_call>"),
    "opened": (t.THINKING, "Hm.\n</think>\n\n", "<tool_call>", f"\n{JSON}\n</tool_call>"),
    "no tools": (t.PLAIN, "", "<tool_call>", f"\n{JSON}\n</tool_call>"),
    "tags": (t.TAGS, "", "<tool_call>", f"\n{FUNCTION}\n</tool_call>"),
    "granite": (t.GRANITE, "", "<|tool_call|>", f"[{JSON}]"),
    "old mistral": (t.OLD_MISTRAL, "", "[TOOL_CALLS]", f'[{JSON[:-1]}, "id": "abcdefghi"}}]'),
    "mistral": (t.MISTRAL, "[THINK]Hm.[/THINK]", "[TOOL_CALLS]", f"add[ARGS]{ARGUMENTS}"),
    "llama": (t.LLAMA, "", '{"name": "add", "parameters":', f" {ARGUMENTS}}}"),
    "gpt-oss": (t.CHANNELS, ANALYSIS, TO_ADD, f" <|constrain|>json<|message|>{ARGUMENTS}"),
}
parametrize_forms = pytest.mark.parametrize(
    ("template", "reasoning", "opener", "rest"), FORMS.values(), ids=FORMS
)
STRICT = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA, "strict": True}}
    for name in ("add", "add_more")
]
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}


@pytest.fixture(scope="module")
def served_store(marker_store):
    return marker_store


@pytest.fixture
def model(client):
    return client.served


def request_choice(client, template, reply, **options):
    messages = [{"role": "user", "content": "Hi"}]
    with script_replies(client.served, template, reply):
        response = client.chat.completions.create(
            model="tiny", messages=messages, **{"max_tokens": 300, **options}
        )
    return response.choices[0]


def get_calls(choice):
    functions = [call.function for call in choice.message.tool_calls or []]
    return [(item.name, json.loads(item.arguments)) for item in functions]


def format_answer(template, text):
    return "<|channel|>final<|message|>" * (template is t.CHANNELS) + text


@parametrize_forms
@pytest.mark.parametrize("options", [{}, {"response_format": FORMAT}], ids=["text", "format"])
def test_a_strict_tool_may_be_called_or_not(client, template, reasoning, opener, rest, options):
    choice = request_choice(client, template, reasoning + opener + rest, tools=STRICT, **options)
    assert (get_calls(choice), choice.finish_reason) == ([("add", VALUES)], "tool_calls")
    assert choice.message.content is None
    assert getattr(choice.message, "reasoning_content", "") == ("Hm." if reasoning else "")
    text = ARGUMENTS if options else 'No <b> call, {"name": "Bob"}.'
    choice = request_choice(
        client, template, reasoning + format_answer(template, text), tools=STRICT, **options
    )
    assert (choice.message.content, get_calls(choice), choice.finish_reason) == (text, [], "stop")


@parametrize_forms
@pytest.mark.parametrize(
    "options",
    [{}, {"response_format": FORMAT}, {"tool_choice": "required"}],
    ids=["auto", "format", "required"],
)
def test_started_call_follows_the_schema(client, template, reasoning, opener, rest, options):
    reply = opener if "tool_choice" in options else reasoning + opener
    options = {"temperature": 1, "seed": 1, "parallel_tool_calls": False, **options}
    choice = request_choice(client, template, reply, tools=STRICT, **options)
    ((_, arguments),) = get_calls(choice)
    jsonschema.validate(arguments, SCHEMA)
    assert choice.message.content is None


@parametrize_forms
def test_an_answer_beside_tools_fits_its_format(client, template, reasoning, opener, rest):
    reply = reasoning + format_answer(template, '{"a": 7}')
    choice = request_choice(client, template, reply, tools=STRICT, response_format=FORMAT)
    jsonschema.validate(json.loads(choice.message.content), SCHEMA)


@pytest.mark.parametrize(
    ("template", "reply", "count"),
    [
        (t.TAGS, f"So:\n{FUNCTION}", 1),
        (t.TAGS, f"<tool_call>\n{FUNCTION}\n</tool_call>\n" * 2, 2),
        (t.THINKING, f"<tool_call>\n{JSON}\n</tool_call></think>", 1),
        (t.THINKING, "Use <tool_call> tags? No.</think>Four.", 0),
        (t.HERMES, f"```json\n{JSON}\n```", 1),
        (t.CHANNELS, f" to=functions.add<|channel|>commentary json<|message|>{ARGUMENTS}", 1),
        (t.HERMES, f"<tool_call>{JSON.replace(' ', '')}</tool_call>", 1),
        (t.LLAMA, f"<|python_tag|>{JSON}; {JSON}", 2),
        (t.GRANITE, f"<tool_call>[{JSON}, {JSON}]", 2),
    ],
)
@pytest.mark.parametrize("value", ["2", "7"])
def test_strict_schema_holds_for_irregular_call_syntax(client, template, reply, count, value):
    calls = get_calls(request_choice(client, template, reply.replace("2", value), tools=STRICT))
    assert calls == [("add", VALUES)] * count if value == "2" else bool(calls) == bool(count)
    for _, arguments in calls:
        jsonschema.validate(arguments, SCHEMA)


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "a\n<b>\n", "a\n<b>\n"),
        ({"type": "string", "maxLength": 3, "pattern": "/"}, "a/b", "a/b"),
        ({"type": "string", "format": "date"}, '"2024-01-02"', "2024-01-02"),
        ({"enum": ["10", "1"]}, "1", "1"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["number", "null"]}, "null", None),
        ({"type": "array", "items": {"$ref": "#"}}, '[{"x": []}]', [{"x": []}]),
    ],
)
def test_grammar_accepts_tagged_values(client, schema, text, expected):
    function = {"name": "f", "strict": True, "parameters": {"properties": {"x": schema}}}
    reply = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>"
    choice = request_choice(
        client, t.TAGS, reply, tools=[{"type": "function", "function": function}]
    )
    assert get_calls(choice) == [("f", {"x": expected})]


@pytest.mark.parametrize(
    "name", ["deepseek v3", "deepseek v4", "gemma", "glm 4.7", "kimi", "lfm", "muse"]
)
def test_a_described_syntax_is_enforced(client, name):
    sample = SAMPLES[name]
    tools = [*STRICT, {"type": "function", "function": {"name": "now"}}]
    choice = request_choice(
        client, sample.template, sample.reasoning + sample.two_calls, tools=tools
    )
    assert (get_calls(choice), choice.message.content) == ([("add", VALUES), ("now", {})], None)
    assert getattr(choice.message, "reasoning_content", "") == ("Hm." if sample.reasoning else "")
    invalid_call = sample.one_call.replace("3.10", "3.x")
    for reply, tool_choice in (
        (sample.reasoning + invalid_call, "auto"),
        (invalid_call, "required"),
    ):
        options = {"tool_choice": tool_choice, "parallel_tool_calls": False}
        (_, arguments), *_ = get_calls(
            request_choice(client, sample.template, reply, tools=tools[:1], **options)
        )
        jsonschema.validate(arguments, SCHEMA)
        assert arguments["v"].startswith("3.")


@pytest.mark.parametrize(
    ("name", "schema", "text", "expected"),
    [
        ("gemma", {"type": "array", "items": {"$ref": "#"}}, "[{x:[]},{}]", [{"x": []}, {}]),
        ("gemma", {}, '{k:[1,<|"|>"<|"|>,None]}', {"k": [1, '"', None]}),
        (
            "gemma",
            {"properties": {"b": {}, "a": {"enum": ["y"]}}},
            '{a:<|"|>y<|"|>,b:1}',
            {"a": "y", "b": 1},
        ),
        ("gemma", {"type": "string", "format": "date"}, '"2024-01-02"', "2024-01-02"),
        ("lfm", {"enum": ["y", "z"]}, "'z'", "z"),
        ("lfm", {"type": ["string", "boolean"]}, "False", False),
    ],
)
def test_grammar_accepts_literal_values(client, name, schema, text, expected):
    function = {"name": "f", "strict": True, "parameters": {"properties": {"x": schema}}}
    sample, tools = SAMPLES[name], [{"type": "function", "function": function}]
    call = f"f{{x:{text}}}<tool_call|>" if name == "gemma" else f"f(x={text})"
    choice = request_choice(client, sample.template, sample.start + call + sample.end, tools=tools)
    assert get_calls(choice) == [("f", {"x": expected})]


def test_a_reply_may_end_in_a_line_break_after_its_call(client):
    reply = f"<tool_call>\n{FUNCTION}\n</tool_call>\n"
    choice = request_choice(client, t.TAGS, reply, tools=STRICT, response_format=FORMAT)
    assert (get_calls(choice), choice.finish_reason) == ([("add", VALUES)], "tool_calls")


def test_muse_answers_the_user_in_a_format(client):
    reply = f"{SAMPLES['muse'].reasoning} to=user<|message|>{ARGUMENTS}"
    message = request_choice(client, t.MUSE, reply, tools=STRICT, response_format=FORMAT).message
    assert (message.reasoning_content, message.content) == ("Hm.", ARGUMENTS)


def test_an_effort_turns_on_thinking_that_is_off_by_default(client):
    template = "{{ reasoning_effort }}" + t.DEEPSEEK_V3_1
    message = request_choice(client, template, "Hm.</think>Yes.", reasoning_effort="high").message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes.")


def test_call_truncated_by_max_tokens_is_returned_as_text(client):
    choice = request_choice(client, t.TAGS, f"<tool_call>\n{FUNCTION}", tools=STRICT, max_tokens=30)
    assert (get_calls(choice), choice.finish_reason) == ([], "length")
    assert choice.message.content.startswith("<tool_call>\n<function=add>")


def test_tools_reach_the_template_as_they_were_sent(client, model):
    tools = [{"function": {"strict": False, "name": "f"}, "type": "function"}]
    with script_replies(model, t.HERMES, "") as prompts:
        client.chat.completions.create(
            model="tiny", messages=[{"role": "user", "content": "Hi"}], extra_body={"tools": tools}
        )
    assert json.dumps(tools) in prompts[0]


@pytest.mark.parametrize(
    ("reply", "options", "expected"),
    [
        ("one<|user|>two", {"stop": "<|user|>"}, "one"),
        ("one<|user|>two<|user|>:", {"stop": "<|user|>:"}, "onetwo"),
        ("one two<|user|>", {"stop": ["<|user|>", "two"]}, "one "),
        ("<think>Hm.</think>two", {"stop": "</think>"}, ""),
        ("one\n<tool_call>", {"stop": "\n", "tools": STRICT}, "one"),
        ("one <tool_call>", {"stop": "<tool_call>", "tools": STRICT}, "one "),
        (ARGUMENTS, {"stop": ",", "response_format": FORMAT}, '{"a": 2'),
        (
            f"<tool_call>{JSON}",
            {"stop": ",", "tools": STRICT, "tool_choice": "required"},
            '<tool_call>{"name": "add"',
        ),
    ],
)
def test_a_stop_string_stops_in_every_form(client, model, reply, options, expected):
    choice = request_choice(client, t.HERMES, reply + " and so on" * 50, max_tokens=60, **options)
    assert (choice.message.content, choice.finish_reason) == (expected, "stop")


def test_a_special_token_stops_a_completion(client, model):
    with script_replies(model, t.PLAIN, "one<|user|>two"):
        response = client.completions.create(model="tiny", prompt="a", stop="<|user|>")
    assert (response.choices[0].text, response.usage.completion_tokens) == ("one", 4)


@pytest.mark.parametrize("form", ["hermes", "opened", "mistral", "gpt-oss"])
def test_python_and_the_terminal_separate_reasoning(model, capsys, form):
    template, reasoning, *_ = FORMS[form]
    reply = reasoning + format_answer(template, "Yes.")
    with script_replies(model, template, reply, reply, "<think>Hm.</think>"):
        answer = model.chat("Hi")
        text_deltas = list(answer)
        show_answer(model.chat("Hi"), ProgressBar(), [])
        assert model.generate("Hi").read() == "<think>Hm.</think>"
    assert ("".join(text_deltas), answer.text, answer.reasoning) == ("Yes.", "Yes.", "Hm.")
    assert len(text_deltas) == len(answer.token_ids) + 1
    assert capsys.readouterr() == ("Yes.\n", "Hm.\n\n")


def test_reasoning_without_an_opener_is_separated_in_the_complete_reply(client, model):
    reply = "Hm.\n</think>\n\nYes."
    message = request_choice(client, t.HERMES, reply).message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes.")
    with script_replies(model, t.HERMES, reply):
        answer = model.chat("Hi")
        assert (answer.read(), answer.reasoning) == ("Yes.", "Hm.")
    for text in ("End with </think>.", "```\n</think>\n```", "Write <think>a\n</think>"):
        assert request_choice(client, t.HERMES, text).message.content == text


@parametrize_forms
def test_python_chats_with_tools_as_the_server_does(
    client, model, template, reasoning, opener, rest
):
    messages = [{"role": "user", "content": "Hi"}]
    with script_replies(
        model, template, reasoning + opener + rest, format_answer(template, "It is 5.")
    ):
        first = model.chat(messages, tools=STRICT)
        assert (first.read(), first.finish_reason) == ("", "tool_calls")
        ((call_id, function),) = [(item["id"], item["function"]) for item in first.tool_calls]
        assert (function["name"], json.loads(function["arguments"])) == ("add", VALUES)
        assert first.reasoning == ("Hm." if reasoning else "")
        messages += [first.message, {"role": "tool", "tool_call_id": call_id, "content": "5"}]
        second = model.chat(messages, tools=STRICT, thinking=False)
        assert (second.read(), second.finish_reason) == ("It is 5.", "stop")
