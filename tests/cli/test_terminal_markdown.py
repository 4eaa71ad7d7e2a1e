import io
import re

import pytest
from markdown_samples import LITERAL_SAMPLES
from rich.console import Console

from flashstream.cli import markdown
from flashstream.cli.markdown_parser import PARSER


@pytest.fixture
def render_lines(monkeypatch):
    monkeypatch.setattr(markdown, "REDRAW_INTERVAL_S", 0)

    def render_lines(text):
        console = Console(file=io.StringIO(), width=100)
        stream = markdown.MarkdownStream(console)
        for character in text:
            stream(character)
        stream.close()
        return [line.rstrip() for line in console.file.getvalue().splitlines() if line.strip()]

    return render_lines


def test_markdown_is_rendered_and_loses_no_text(render_lines):
    text = "**Bold** Vec<T>\nnext\x1b\n\n1. one\n2. two\n\n```py\na = 1\n\nb = 2\n```\n\n<think>"
    lines = [line.strip() for line in render_lines(text)]
    assert lines == ["Bold Vec<T>", "next\\x1b", "1 one", "2 two", "a = 1", "b = 2", "<think>"]


@pytest.mark.parametrize("text", LITERAL_SAMPLES)
def test_code_and_arithmetic_keep_their_characters(render_lines, text):
    assert " ".join(render_lines(text)).split() == text.split()


def test_indentation_is_kept(render_lines):
    assert render_lines("if x:\n    y = 1") == ["if x:", "    y = 1"]


@pytest.mark.parametrize(
    ("text", "expected_tags"),
    [
        ("**Note:** *this* and _that_.", ["strong", "em", "em"]),
        ("(**`code`**), ***both***", ["strong", "code", "em", "strong"]),
        ("**bold *and italic* text**", ["strong", "em"]),
        ("这是**重点**内容", ["strong"]),
    ],
)
def test_emphasis_is_still_rendered(text, expected_tags):
    assert re.findall(r"<(\w+)>", PARSER.renderInline(text)) == expected_tags
