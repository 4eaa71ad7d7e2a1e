"""An effort maps to the nearest level that the template supports."""

import pytest

from flashstream.text.chat_format import ChatFormat

EFFORTS = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
USER_MESSAGES = [{"role": "user", "content": "Hi"}]


def create_validating_template(levels, variable="reasoning_effort"):
    return (
        f"{{% if {variable} is defined and {variable} not in {levels} %}}"
        f"{{{{ raise_exception('unknown level') }}}}{{% endif %}}{{{{ {variable} }}}}"
    )


def create_ignoring_template(levels):
    return f"{{{{ reasoning_effort if reasoning_effort in {levels} else 'default' }}}}"


# As in Qwen4, where the switch and the effort must agree.
CONFLICT_CHECKING = create_validating_template(["off", "low", "high", "xhigh"]) + (
    "{% if enable_thinking is defined and reasoning_effort is defined "
    "and enable_thinking == (reasoning_effort == 'off') %}"
    "{{ raise_exception('conflict') }}{% endif %}"
)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CONFLICT_CHECKING, "off low low high high xhigh xhigh"),
        (
            create_validating_template(["low", "medium", "xhigh"]),
            "low low low medium xhigh xhigh xhigh",
        ),
        (
            create_validating_template(["low", "high", "max"], "thinking_effort"),
            "low low low high high max max",
        ),
        (create_validating_template(["none", "high"]), "none high high high high high high"),
        (create_ignoring_template(["max"]), "default default default default default max max"),
        (create_ignoring_template(["low", "high"]), "low low low default high high high"),
        ("{{ reasoning_effort }}{# <|channel|> #}", "low low low medium high high high"),
        ("{{ reasoning_effort }}", "minimal minimal low medium high xhigh max"),
    ],
    ids=range(8),
)
def test_each_effort_maps_to_the_nearest_level(template, expected):
    chat_format = ChatFormat(template, {})
    actual = [chat_format.render(USER_MESSAGES, reasoning_effort=effort) for effort in EFFORTS]
    assert actual == expected.split()


def test_the_thinking_switch_overrides_a_conflicting_effort():
    render = ChatFormat(CONFLICT_CHECKING, {}).render
    assert render(USER_MESSAGES, reasoning_effort="high", enable_thinking=False) == "off"
    assert render(USER_MESSAGES, reasoning_effort="none", enable_thinking=True) == "low"
