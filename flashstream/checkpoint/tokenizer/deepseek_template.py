"""A chat template for DeepSeek V3.2 and V4, whose checkpoints have a Python program instead.

It renders the turns. Tools and calls arrive as text, in the syntax that its Jinja comment names.
"""

from flashstream.text.markers import DSML_FUNCTIONS, DSML_TOOLS

_USER, _ASSISTANT = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"
_TURNS = """
{%- set thinks = thinking | default(enable_thinking | default(false)) %}
{%- set turns = messages | rejectattr('role', 'eq', 'system') | list %}
{%- set roles = turns | map(attribute='role') | list %}
{{- bos_token + messages | selectattr('role', 'eq', 'system') | join('\\n\\n', 'content') }}
{%- for turn in turns %}
  {%- set before = none if loop.first else roles[loop.index0 - 1] %}
  {%- if turn.role == 'assistant' %}
    {%- set is_current = 'user' not in roles[loop.index:] %}
    {{- reply_start(before) }}
    {%- if thinks and (is_current or (keeps_reasoning_with_tools and 'tool' in roles)) %}
      {{- '<think>' + (turn.reasoning_content or '') }}
    {%- endif %}
    {{- '</think>' + (turn.content or '') + eos_token }}
  {%- else %}
    {{- input(turn, before, roles[loop.index]) }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- reply_start(roles[-1]) + ('<think>' if thinks else '</think>') }}
{%- endif %}"""
# In V3.2 the results are inside the assistant's turn. In V4 they are the user's.
_V3_2 = """
{%- set keeps_reasoning_with_tools = false %}
{%- macro reply_start(before) %}{{ '\\n\\n' if before == 'tool' else assistant }}{% endmacro %}
{%- macro input(turn, before, after) %}
  {%- if turn.role == 'tool' %}
    {{- '' if before == 'tool' else '\\n\\n<function_results>' }}
    {{- '\\n<result>' + turn.content + '</result>' }}
    {{- '' if after == 'tool' else '\\n</function_results>' }}
  {%- else %}
    {{- user + turn.content }}
  {%- endif %}
{%- endmacro %}"""
_V4 = """
{%- set keeps_reasoning_with_tools = true %}
{%- macro reply_start(before) %}{{ assistant }}{% endmacro %}
{%- macro input(turn, before, after) %}
  {{- '\\n\\n' if before in ('user', 'tool') else user }}
  {{- '<tool_result>' + turn.content + '</tool_result>' if turn.role == 'tool' else turn.content }}
{%- endmacro %}"""


def _build_template(call_opener: str, version_macros: str) -> str:
    names = f"{{% set user, assistant = '{_USER}', '{_ASSISTANT}' %}}"
    return f"{{# {call_opener} #}}{names}{version_macros}{_TURNS}"


# By transformers' `model_type`, and by llama.cpp's architecture.
_TEMPLATES = {
    **dict.fromkeys(("deepseek_v32", "deepseek32"), _build_template(DSML_FUNCTIONS.opener, _V3_2)),
    **dict.fromkeys(("deepseek_v4", "deepseek4"), _build_template(DSML_TOOLS.opener, _V4)),
}


def get_fallback_templates(model_type: object) -> dict[str, str]:
    """Return the templates, by name, for a checkpoint of `model_type` that has none."""
    return {"default": _TEMPLATES[str(model_type)]} if str(model_type) in _TEMPLATES else {}
