"""Small templates with the markers, restrictions and call forms of the real model families."""

import re

_TOOLS = "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
_GENERATION_PROMPT = "assistant: "


def _build_template(
    call, preamble="", message_prefix="", opening=_GENERATION_PROMPT, calls="m.tool_calls or []"
):
    return (
        preamble + "{% for m in messages %}" + message_prefix + "{{ m.role }}: {{ m.content }}"
        "{% for c in " + calls + " %}" + call + "{% endfor %}|{% endfor %}" + opening
    )


def _build_rejection(condition):
    return "{% if " + condition + " %}{{ raise_exception('not here') }}{% endif %}"


_JSON = "{{ c.function | tojson }}"
_ARGUMENTS = "{{ c.function.arguments | tojson }}"
_LATE_SYSTEM = _build_rejection("m.role == 'system' and not loop.first")
_NINE_CHARACTER_ID = _build_rejection("c.id | length != 9") + "{{ c.id }}"
_RESULT_ID = (
    _build_rejection("m.role == 'tool' and m.tool_call_id | length != 9") + "{{ m.tool_call_id }}"
)

PLAIN = _build_template("")
HERMES = _build_template(f"<tool_call>{_JSON}</tool_call>", _TOOLS + "{# <think></think> #}")
THINKING = _build_template(
    f"<tool_call>{_JSON}</tool_call>", _TOOLS, opening=_GENERATION_PROMPT + "<think>\n\n"
)
TAGS = _build_template(
    "<tool_call><function={{ c.function.name }}>{% for k, v in c.function.arguments | items %}"
    "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>",
    _TOOLS,
    _LATE_SYSTEM,
)
GRANITE = _build_template("", _TOOLS + "{# <|tool_call|> #}")  # it drops calls
GRANITE_THINKING = GRANITE + "{# <think></think><response></response> #}"
GRANITE_PROSE = GRANITE + "{# Here is my thought process: Here is my response: #}"
OLD_MISTRAL = _build_template(
    f"[TOOL_CALLS][{_JSON}{_NINE_CHARACTER_ID}]", _TOOLS, _LATE_SYSTEM + _RESULT_ID
)
MISTRAL = _build_template(
    "[TOOL_CALLS]{{ c.function.name }}[ARGS]" + _ARGUMENTS, _TOOLS + "{# [THINK][/THINK] #}"
)
LLAMA = _build_template(_build_rejection("loop.length > 1") + _JSON, _TOOLS)
CHANNELS = _build_template(
    "to=functions.{{ c.function.name }}<|channel|>" + _ARGUMENTS,
    _TOOLS,
    calls="(m.tool_calls or [])[:1]",
)
# Renders a reply as it was generated, and keeps its reasoning until the next user message.
AGENT = (
    _TOOLS + "{% for m in messages %}" + _LATE_SYSTEM + "{{ m.role }}: "
    "{% if m.reasoning_content and 'user' not in messages[loop.index :] | map(attribute='role') %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{{ '\\n' if m.content and m.tool_calls }}{% for c in m.tool_calls or [] %}"
    "<tool_call>" + _JSON + "</tool_call>{% endfor %}</s>{% endfor %}" + _GENERATION_PROMPT
)
NO_SYSTEM = _build_template(
    "", message_prefix=_build_rejection("(m.role == 'user') != (loop.index0 % 2 == 0)")
)


def to_deepseek_markers(text):
    """Use DeepSeek's fullwidth bars, and its U+2581 for each underscore of a call marker."""
    spaced = re.sub(r"<\|tool\w+\|>", lambda match: match[0].replace("_", "\u2581"), text)
    return spaced.replace("|", "\uff5c")


def _build_marker_template(*markers, **options):
    """Build a template that has `markers` but renders no calls, so they arrive as text."""
    return _build_template("", _TOOLS + "{# " + " ".join(markers) + " #}", **options)


DEEPSEEK_CALLS = to_deepseek_markers("<|tool_calls_begin|>")
DEEPSEEK_V3 = PLAIN + "{# " + DEEPSEEK_CALLS + " ```json #}"
DEEPSEEK_V3_1 = _build_template(
    DEEPSEEK_CALLS + "{{ '' + c.function.arguments }}",  # it fails on an object
    opening=_GENERATION_PROMPT + "{{ '<think>' if thinking else '</think>' }}",
)
DEEPSEEK_V3_2 = _build_marker_template(to_deepseek_markers("<|DSML|function_calls>"), "<think>")
DEEPSEEK_V4 = _build_marker_template(to_deepseek_markers("<|DSML|tool_calls>"), "<think>")
GEMMA = _build_marker_template("<|tool_call>", "<|channel>thought")
GLM_4_5 = _build_marker_template("<tool_call>", "</arg_key>\n", "<think>")
GLM_4_7 = _build_marker_template(
    "<tool_call>", "</arg_key>", opening=_GENERATION_PROMPT + "<think>"
)
KIMI = _build_template(
    "<|tool_calls_section_begin|>{{ c.id }}" + _ARGUMENTS, _TOOLS, "{{ m.tool_call_id }}"
)
LFM = _build_marker_template("List of tools: ", "<|im_start|>")
MUSE = "{{ reasoning_strength }}" + _build_marker_template("<atem:function_calls>")
