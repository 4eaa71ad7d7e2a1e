"""For each custom syntax: a template, reasoning, and the calls add(a=2, v="3.10") and now()."""

from typing import NamedTuple

import chat_templates as t


class CallSample(NamedTuple):
    template: str
    reasoning: str
    start: str  # up to the first call's name
    add: str
    now: str  # including the separator between the calls
    end: str

    @property
    def one_call(self):
        return self.start + self.add + self.end

    @property
    def two_calls(self):
        return self.start + self.add + self.now + self.end


def _create_deepseek_sample(template, reasoning, *parts):
    return CallSample(template, reasoning, *map(t.to_deepseek_markers, parts))


def _create_dsml_sample(template, section):
    return _create_deepseek_sample(
        template,
        _REASONING,
        f'\n\n<|DSML|{section}>\n<|DSML|invoke name="',
        'add">\n<|DSML|parameter name="a" string="false">2</|DSML|parameter>\n'
        '<|DSML|parameter name="v" string="true">3.10</|DSML|parameter>\n</|DSML|invoke>\n',
        '<|DSML|invoke name="now">\n</|DSML|invoke>\n',
        f"</|DSML|{section}>",
    )


_REASONING, _JSON = "<think>Hm.</think>", '{"a": 2, "v": "3.10"}'
_GLM = "add~<arg_key>a</arg_key>~<arg_value>2</arg_value>~"
_GLM += "<arg_key>v</arg_key>~<arg_value>3.10</arg_value>~</tool_call>"
_ATEM = '<|message|><atem:function_calls>\n<atem:invoke name="'
_END_OF_ATEM = "</atem:invoke>\n</atem:function_calls>"
SAMPLES = {
    "deepseek v3": _create_deepseek_sample(
        t.DEEPSEEK_V3,
        "",
        "<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>",
        f"add\n```json\n{_JSON}\n```<|tool_call_end|>",
        "\n<|tool_call_begin|>function<|tool_sep|>now\n```json\n{}\n```<|tool_call_end|>",
        "<|tool_calls_end|>",
    ),
    "deepseek v3.1": _create_deepseek_sample(
        t.DEEPSEEK_V3_1,
        _REASONING,
        "<|tool_calls_begin|><|tool_call_begin|>",
        f"add<|tool_sep|>{_JSON}<|tool_call_end|>",
        "<|tool_call_begin|>now<|tool_sep|>{}<|tool_call_end|>",
        "<|tool_calls_end|>",
    ),
    "deepseek v3.2": _create_dsml_sample(t.DEEPSEEK_V3_2, "function_calls"),
    "deepseek v4": _create_dsml_sample(t.DEEPSEEK_V4, "tool_calls"),
    "gemma": CallSample(
        t.GEMMA,
        "<|channel>thought\nHm.\n<channel|>",
        "<|tool_call>call:",
        'add{a:2,v:<|"|>3.10<|"|>}<tool_call|>',
        "<|tool_call>call:now{}<tool_call|>",
        "",
    ),
    "glm 4.5": CallSample(
        t.GLM_4_5,
        _REASONING,
        "\n<tool_call>",
        _GLM.replace("~", "\n"),
        "\n<tool_call>now\n</tool_call>",
        "",
    ),
    "glm 4.7": CallSample(
        t.GLM_4_7,
        "Hm.</think>",
        "<tool_call>",
        _GLM.replace("~", ""),
        "<tool_call>now</tool_call>",
        "",
    ),
    "kimi": CallSample(
        t.KIMI,
        "",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.",
        f"add:0<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>",
        "<|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    ),
    "lfm": CallSample(
        t.LFM, "", "<|tool_call_start|>[", 'add(a=2, v="3.10")', ", now()", "]<|tool_call_end|>"
    ),
    "muse": CallSample(
        t.MUSE,
        " to=self<|message|>Hm.<|eom|><|start|>assistant",
        f" to=add{_ATEM}",
        'add">\n<atem:parameter name="a">2</atem:parameter>\n'
        f'<atem:parameter name="v">3.10</atem:parameter>\n{_END_OF_ATEM}',
        f'<|eom|><|start|>assistant to=now{_ATEM}now">\n{_END_OF_ATEM}',
        "",
    ),
}
