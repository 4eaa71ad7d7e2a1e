"""The markers that each model family uses in its replies."""

from typing import NamedTuple


class Tags(NamedTuple):
    opener: str
    closer: str


def _format_deepseek_marker(name: str) -> str:
    return "<\uff5c" + name.replace(" ", "\u2581") + "\uff5c>"


def _create_deepseek_tags(name: str) -> Tags:
    return Tags(_format_deepseek_marker(f"{name} begin"), _format_deepseek_marker(f"{name} end"))


def _create_xml_tags(name: str) -> Tags:
    return Tags(f"<{name}>", f"</{name}>")


# Terminates text that is still being generated. No decoded token contains a lone surrogate.
INCOMPLETE = "\udfff"

# A gpt-oss message is a header that names a channel, MESSAGE, the text, and END.
START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
CONSTRAIN = "<|constrain|>"
# Muse-Glimmer's headers name only a recipient.
TO_SELF, TO_USER, END_OF_MESSAGE = " to=self", " to=user", "<|eom|>"
_STOP_MARKERS = ("<|call|>", "<|return|>")
CHANNEL_MARKERS = (START, CHANNEL, MESSAGE, END, END_OF_MESSAGE, CONSTRAIN, *_STOP_MARKERS)

THINK, MISTRAL_THINK = _create_xml_tags("think"), Tags("[THINK]", "[/THINK]")
GRANITE_THINK = Tags("Here is my thought process:", "Here is my response:")
GRANITE_RESPONSE = _create_xml_tags("response")
GEMMA_CHANNEL = "<|channel>"
GEMMA_THINK = Tags(f"{GEMMA_CHANNEL}thought", "<channel|>")

TOOL_CALL, END_TOOL_CALL, PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"
GRANITE_CALLS, MISTRAL_CALLS, CALL_ID, ARGS = "<|tool_call|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
GEMMA_CALL, GEMMA_QUOTE = Tags("<|tool_call>", "<tool_call|>"), '<|"|>'
GLM_KEY, GLM_VALUE = _create_xml_tags("arg_key"), _create_xml_tags("arg_value")
LFM_CALLS = Tags("<|tool_call_start|>", "<|tool_call_end|>")
KIMI_CALLS = Tags("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")
KIMI_CALL = Tags("<|tool_call_begin|>", "<|tool_call_end|>")
KIMI_SEPARATOR = "<|tool_call_argument_begin|>"
DEEPSEEK_CALLS = _create_deepseek_tags("tool calls")
DEEPSEEK_CALL = _create_deepseek_tags("tool call")
DEEPSEEK_SEPARATOR = _format_deepseek_marker("tool sep")
# The tag name prefixes of DeepSeek V3.2 and V4, and of Muse-Glimmer.
DSML, ATEM = "\uff5cDSML\uff5c", "atem:"
DSML_FUNCTIONS = _create_xml_tags(f"{DSML}function_calls")
DSML_TOOLS = _create_xml_tags(f"{DSML}tool_calls")
ATEM_CALLS = _create_xml_tags(f"{ATEM}function_calls")

# Small models confuse the markers, so all are parsed regardless of the template.
_CALL_TAGS = (
    Tags(TOOL_CALL, END_TOOL_CALL),
    Tags(GRANITE_CALLS, "<|/tool_call|>"),
    *(GEMMA_CALL, LFM_CALLS, KIMI_CALLS, KIMI_CALL, DEEPSEEK_CALLS, DEEPSEEK_CALL),
    *(DSML_FUNCTIONS, DSML_TOOLS, ATEM_CALLS),
)
CALL_OPENERS = (MISTRAL_CALLS, PYTHON_TAG, *(tags.opener for tags in _CALL_TAGS))
CALL_CLOSERS = tuple(dict.fromkeys(tags.closer for tags in _CALL_TAGS))
CALL_MARKERS = (
    *(*CALL_OPENERS, *CALL_CLOSERS, *GLM_KEY, *GLM_VALUE),
    *(CALL_ID, ARGS, DEEPSEEK_SEPARATOR, KIMI_SEPARATOR, GEMMA_QUOTE, DSML),
)
