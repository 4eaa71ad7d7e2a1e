"""A conversation that the template supports is rendered unchanged, and any other is adapted."""

import re

import chat_templates as t
import pytest
import tiny

from flashstream.errors import FlashStreamError
from flashstream.text.chat_format import ChatFormat
from flashstream.text.codec import TextCodec

TOOLS = [{"function": {"strict": True, "name": "add"}, "type": "function"}]
TEMPLATES = [t.PLAIN, t.HERMES, t.TAGS, t.GRANITE, t.OLD_MISTRAL, t.LLAMA, t.CHANNELS, t.NO_SYSTEM]


def create_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def create_call_messages(*values):
    calls = [
        {"id": f"call_{value}", "function": {"name": "add", "arguments": {"a": value}}}
        for value in values
    ]
    results = [
        create_message("tool", f"{value}-result", tool_call_id=f"call_{value}")
        for value in reversed(values)
    ]
    return [create_message("assistant", "", tool_calls=calls), *results]


def test_supported_conversation_matches_transformers():
    messages = [
        create_message("system", "A"),
        create_message("system", "B"),
        create_message("user", "C"),
        *create_call_messages("x", "y"),
    ]
    expected = tiny.make_tokenizer().apply_chat_template(
        messages, TOOLS, chat_template=t.HERMES, tokenize=False, add_generation_prompt=True
    )
    assert ChatFormat(t.HERMES, {}).render(messages, TOOLS) == expected


@pytest.mark.parametrize("template", TEMPLATES)
def test_no_message_is_rejected_or_dropped(template):
    messages = [
        *(
            create_message("system", "rule1"),
            create_message("developer", "rule2"),
            create_message("assistant", "greeting"),
        ),
        *(
            create_message("user", "ask1"),
            create_message("user", "ask2"),
            *create_call_messages("first", "second"),
        ),
        *(create_message("system", "rule3"), create_message("user", "ask3")),
    ]
    prompt = ChatFormat(template, {}).render(messages, [{"function": {"name": "offered"}}])
    words = re.findall(r"[\w-]+", prompt)
    expected = "rule1 rule2 rule3 greeting ask1 ask2 ask3 first second first-result second-result"
    assert all(words.count(word) == 1 for word in [*expected.split(), "offered"]), prompt


@pytest.mark.parametrize("template", [t.TAGS, t.HERMES])
def test_late_system_message_preserves_prompt_prefix(template):
    chat_format = ChatFormat(template, {})
    messages = [
        create_message("system", "A"),
        create_message("developer", "B"),
        create_message("user", "C"),
        *create_call_messages("x"),
    ]
    before = chat_format.render(messages, TOOLS).removesuffix("assistant: ")
    assert chat_format.render([*messages, create_message("system", "D")], TOOLS).startswith(before)


@pytest.mark.parametrize(
    ("template", "expected"),
    [(t.HERMES, ""), (t.AGENT, "\n"), (t.HERMES.replace("m.content", "m.content | trim"), None)],
)
def test_call_separator_is_detected(template, expected):
    assert ChatFormat(template, {}).call_separator == expected


def test_shortened_id_pairs_call_with_result():
    prompt = ChatFormat(t.OLD_MISTRAL, {}).render(
        [create_message("user", "A"), *create_call_messages("x", "y")], TOOLS
    )
    x, y = re.findall(r"}}(\w{9})]", prompt)
    assert x != y
    assert f"{y}tool: y-result|{x}tool: x-result" in prompt


def test_split_calls_are_followed_by_their_results():
    prompt = ChatFormat(t.LLAMA, {}).render(
        [create_message("user", "A"), *create_call_messages("x", "y")], TOOLS
    )
    assert re.findall(r'"[xy]"|.-result', prompt) == ['"x"', "x-result", '"y"', "y-result"]


def test_missing_description_is_defaulted_if_required():
    template = "{% for each in tools or [] %}{{ each.function.name + each.function.description }};"
    assert (
        ChatFormat(template + "{% endfor %}", {}).render([create_message("user", "A")], TOOLS)
        == "add;"
    )


def test_required_user_message_or_reasoning_is_added():
    requires_user = "{{ (messages | selectattr('role', 'eq', 'user') | first).content }}"
    assert ChatFormat(requires_user, {}).render([create_message("system", "A")]) == "A"
    requires_reasoning = "{{ messages[-1].reasoning_content + messages[-1].content }}"
    history = [create_message("user", "A"), create_message("assistant", "B")]
    assert ChatFormat(requires_reasoning, {}).render(history) == "B"


def test_template_error_is_raised_if_no_adaptation_works():
    with pytest.raises(FlashStreamError, match="never"):
        ChatFormat("{{ raise_exception('never') }}", {}).render(
            [create_message("user", "A")], TOOLS
        )


def test_tool_use_template_is_selected_with_tools():
    config = {
        "chat_template": t.PLAIN,
        "chat_templates": {"tool_use": t.TAGS},
        "special_tokens": {},
    }
    codec = TextCodec(tiny.make_tokenizer().backend_tokenizer.to_str().encode(), config)
    assert codec.render_chat([create_message("user", "A")]) == "user: A|assistant: "
    assert codec.render_chat([create_message("user", "A")], TOOLS).startswith("tools: [")
