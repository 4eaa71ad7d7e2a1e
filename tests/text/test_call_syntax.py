"""Parse each custom call syntax from replies, and format it into prompts."""

import ast
import json

import chat_templates as t
import pytest
from call_samples import SAMPLES

from flashstream.checkpoint.tokenizer.deepseek_template import get_fallback_templates
from flashstream.text.chat_format import ChatFormat
from flashstream.text.reply_parser import ReplyParser, create_splitter
from flashstream.text.tool_calls.syntax import ParsedCall

TOOLS = {"add": {"properties": {"a": {"type": "integer"}, "v": {"type": "string"}}}, "now": {}}
ADD, NOW = ParsedCall("add", {"a": 2, "v": "3.10"}), ParsedCall("now", {})
USER = {"role": "user", "content": "Hi"}
TOOL_DEFINITIONS = [{"type": "function", "function": {"name": "add"}}]
parametrize_samples = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)


def create_format(template):
    return ChatFormat(template, {"bos_token": "^", "eos_token": "$"}, [t.DEEPSEEK_CALLS])


def parse_reply(template, text):
    """Return reasoning, answer and calls, which must not change if fed one character at a time."""
    chat_format, results = create_format(template), []
    for text_deltas in ([text], text):
        reply = ReplyParser(
            create_splitter(chat_format.dialect, chat_format.render([USER]), TOOLS), TOOLS
        )
        parts = [*map(reply.feed, text_deltas), reply.finish()]
        results.append((*map("".join, zip(*parts, strict=True)), reply.calls))
    assert results[0] == results[1]
    return results[0]


def create_call_messages(*calls, text=""):
    tool_calls = [
        {"id": f"id{index}", "function": call._asdict()} for index, call in enumerate(calls)
    ]
    results = [
        {"role": "tool", "content": "done", "tool_call_id": call["id"]} for call in tool_calls
    ]
    return [{"role": "assistant", "content": text, "tool_calls": tool_calls}, *results]


@parametrize_samples
def test_reasoning_and_calls_are_parsed(sample):
    expected = ("Hm." if sample.reasoning else "", "", [ADD, NOW])
    assert parse_reply(sample.template, sample.reasoning + sample.two_calls) == expected


@parametrize_samples
def test_formatted_values_round_trip(sample):
    text = ' it\'s "x", b=1)] </tool_call> {k:1} \\n\n<think>é\n'
    call = ParsedCall("add", {"a": -1, "v": text, "a b-c": {"k:": [1.5, None, True, "", {}]}})
    formatted = create_format(sample.template).dialect.format_calls([call, NOW])
    assert parse_reply(t.HERMES, f"So:{formatted}") == ("", "So:", [call, NOW])


@parametrize_samples
def test_truncated_call_never_loses_arguments(sample):
    text = create_format(sample.template).dialect.format_calls([ADD])
    for length in range(len(text)):
        reply = ReplyParser(tools=TOOLS)
        answer = reply.feed(text[:length]).answer + reply.finish(is_truncated=True).answer
        assert reply.calls == [ADD] or (answer, reply.calls) == (text[:length], [])


@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        (t.GEMMA, "<|channel>thought\n<channel|>Yes.", ("", "Yes.", [])),
        (t.GEMMA, "Yes.<|channel>thought\nHm.<channel|>", ("Hm.", "Yes.", [])),
        (t.GEMMA, "Yes.<channel|>", ("", "Yes.", [])),
        (t.GEMMA, "<|tool_call>call:add{v:None}", ("", "", [ParsedCall("add", {"v": None})])),
        (t.GLM_4_5, "Use <tool_call> now", ("", "Use <tool_call> now", [])),
        (t.LFM, "Try now() or [now()]", ("", "Try now() or [now()]", [])),
        (t.LFM, "<|tool_call_start|>[add(v='it's')]", ("", "", [ParsedCall("add", {"v": "it's"})])),
        (t.LFM, "<|tool_call_start|>[rm(), now()]", ("", "<|tool_call_start|>[rm(),", [NOW])),
        (t.MUSE, SAMPLES["muse"].reasoning + " to=user<|message|>Yes.", ("Hm.", "Yes.", [])),
        (t.MUSE, SAMPLES["muse"].one_call.replace("add", "add.add"), ("", "", [ADD])),
    ],
)
def test_irregular_markers_and_non_calls_are_parsed(template, text, expected):
    assert parse_reply(template, text) == expected


@pytest.mark.parametrize(
    "body",
    [
        'call:ns:add{a:2,v:<|"|>3.10<|"|>}',
        "call:google:mcp:math-tools:add{a: 2, v: '3.10'}",
        'ns:add{a:2,v:<|"|>3.10<|"|>}',
        ':add{a:2,v:<|"|>3.10<|"|>}',
        'call:add(a=2, v="3.10")',
        'call:ns:add(a:2,v:<|"|>3.10<|"|>)',
        'call:add({a: 2, v: "3.10"})',
    ],
)
def test_gemma_calls_accept_namespaces_and_parentheses(body):
    text = f"<|tool_call>{body}<tool_call|><|tool_call>call:now()<tool_call|>"
    assert parse_reply(t.GEMMA, text) == ("", "", [ADD, NOW])


@pytest.mark.parametrize("name", ["fs:read", "fs__read", "fs.read"])
def test_namespace_selects_among_tools_with_same_suffix(name):
    reply = ReplyParser(tools={"read": {}, name: {}})
    reply.feed("<|tool_call>call:fs:read{}<tool_call|>")
    reply.finish()
    assert reply.calls == [ParsedCall(name, {})]


@pytest.mark.parametrize(
    "source",
    [
        *("(4, 7)", "(4,)", "()", "(4)", "[(1, 2), ('a)', None)]", "{'a': (1, {2})}"),
        *("+5", ".5", "5.", "-1e3", "1_000", "0x1F", "00.5"),
        *(r"r'\n\d'", '"""a\n"b" c"""', "'''it's'''", "''"),
    ],
)
def test_python_literals_have_their_python_values(source):
    expected = json.loads(json.dumps(ast.literal_eval(source), default=list))
    text = f"<|tool_call_start|>[add(x={source}, a=1)]<|tool_call_end|>"
    assert parse_reply(t.LFM, text) == ("", "", [ParsedCall("add", {"x": expected, "a": 1})])


@pytest.mark.parametrize(
    "text",
    [
        "<|tool_call_start|>[add(a=07, v=07030, x=[09])]",
        "<|tool_call>call:add{a:07,v:07030,x:[09]}",
        '<tool_call>{"name": "add", "arguments": {"a": 07, "v": 07030, "x": [09]}}',
    ],
)
def test_leading_zeros_are_kept_only_for_a_string_parameter(text):
    assert parse_reply(t.HERMES, text)[2] == [ParsedCall("add", {"a": 7, "v": "07030", "x": [9]})]


@pytest.mark.parametrize("value", ["+15551234", "(1, 2)", "{1, 2}", ".5", "07"])
def test_tagged_value_without_schema_stays_text(value):
    text = f"<tool_call><function=add><parameter=x>{value}</parameter></function>"
    assert parse_reply(t.TAGS, text)[2] == [ParsedCall("add", {"x": value})]


def test_unpaired_surrogate_in_call_is_replaced():
    text = r'<tool_call>{"name": "add", "arguments": {"v": "\ud83d\ude00\ud83d"}}'
    assert parse_reply(t.HERMES, text)[2] == [ParsedCall("add", {"v": "😀\ufffd"})]


@pytest.mark.parametrize("name", [name for name in SAMPLES if name not in ("kimi", "muse")])
def test_unrendered_calls_are_formatted_in_model_syntax(name):
    messages = [{"role": "system", "content": "Rule"}, USER, *create_call_messages(ADD, NOW)]
    prompt = create_format(SAMPLES[name].template).render(messages, TOOL_DEFINITIONS)
    assert f"|user: Hi|assistant: {SAMPLES[name].two_calls}|tool: done|tool: done|" in prompt


def test_distilled_model_without_deepseek_tokens_uses_json():
    assert "<tool_call>" in ChatFormat(t.DEEPSEEK_V3, {}).render([USER], TOOL_DEFINITIONS)


def test_kimi_call_ids_have_tool_name_and_running_index():
    prompt = create_format(t.KIMI).render(
        [USER, *create_call_messages(ADD), *create_call_messages(NOW)], TOOL_DEFINITIONS
    )
    assert "functions.add:0tool: done" in prompt
    assert "functions.now:1{}|functions.now:1tool: done" in prompt


def test_gemma_turn_is_reopened_after_results():
    prompt = create_format(t.GEMMA + "{{ '<turn|>\\n' }}").render(
        [USER, *create_call_messages(ADD, text="So:")]
    )
    assert prompt.endswith("<turn|>\n<|turn>model\n")


def test_setting_is_passed_under_template_alias():
    deepseek, muse = create_format(t.DEEPSEEK_V3_1), create_format(t.MUSE)
    assert "enable_thinking" in deepseek.variables
    assert deepseek.render([USER], enable_thinking=True).endswith("<think>")
    assert deepseek.render([USER], enable_thinking=True, thinking=False).endswith("</think>")
    assert muse.render([USER], reasoning_effort="low").startswith("low")


@pytest.mark.parametrize(
    ("family", "name", "results"),
    [
        (
            "deepseek_v32",
            "deepseek v3.2",
            "\n\n<function_results>\n<result>done</result>\n</function_results>\n\n",
        ),
        ("deepseek4", "deepseek v4", "<|User|><tool_result>done</tool_result><|Assistant|>"),
    ],
)
def test_deepseek_fallback_template_renders_turns(family, name, results):
    chat_format = create_format(get_fallback_templates(family)["default"])
    call, result = create_call_messages(ADD)
    messages = [USER, {**call, "reasoning_content": "Hm."}, result]
    turns = f"<|User|>Hi<|Assistant|><think>Hm.</think>{SAMPLES[name].one_call}${results}<think>"
    assert chat_format.render(messages, TOOL_DEFINITIONS, enable_thinking=True).endswith(
        t.to_deepseek_markers(turns)
    )
    assert chat_format.render([USER]) == t.to_deepseek_markers("^<|User|>Hi<|Assistant|></think>")
