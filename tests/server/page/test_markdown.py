"""The chat page renders Markdown, and keeps the characters of text that only resembles it."""

import random
import re
from html.parser import HTMLParser

import chat_templates as t
from chat_page import complete_turn
from markdown_it import MarkdownIt
from markdown_samples import LITERAL_SAMPLES
from scripting import script_replies

MARKDOWN_SAMPLES = [
    "# Title\n\nSome *soft*, **hard**, ***both***, ~~gone~~ and `a * b` text.\nNext line.",
    "**bold with *inner* text**, *a **b** c*, snake_case_name, _one_ and 2 * 3 * 4",
    "**Note:** see [the `docs`](https://a.example/x_(y)) or <https://b.example/> (**now**).",
    '"*Hamlet*", **"quoted"**, **`code`**: **yes**/**no**, **well**-known, **it**\'s, **50%**.',
    "这是**重要**的。**중요**한 **Привет**, мир — *да* 🙂**ok**",
    "Steps:\n1. First\n   - inner\n   - more\n2. Two\n\n   ```py\n   x = 1\n   ```\n3. C\n\nEnd",
    "3. three\n4. four\n\n- a\nlazy\n- b\n\n---\n\n> quoted\n> - item\n\n## After",
    "| A | B |\n| --- | --: |\n| `x \\| y` | **z** |\n| 1 | 2 |\n| | 3 |\n| 4 | |\n\ntext",
    "A | B\n--- | ---\n1 | 2\n3\n\n> | C |\n> | --- |\n> | 5 |",
    "````md\n```\n# not a title\n```\n````\n\n``a ` b`` and <b>tags</b>\n\n```\nnever closed",
]
SOURCE_FRAGMENTS = [
    *("\n", "\n\n", "\r\n", " ", "  ", "    ", "\t", "*", "**", "_", "~~", "`", "```", "\\", "|"),
    *("- ", "1. ", "> ", "# ", "---", "| - | - |\n", "[", "](", ")", "<", "&", ":"),
]
# Renders each text in chunks of `chunkLength` characters, or in one if that is null.
RENDER = """async ([texts, chunkLength]) => {
  const { MarkdownView } = await import("./markdown.js");
  return texts.map((text) => {
    const container = document.createElement("div");
    const view = new MarkdownView(container);
    for (let end = 0; end < text.length; ) {
      end += chunkLength ?? text.length;
      view.setText(text.slice(0, end));
    }
    container.querySelectorAll("button").forEach((button) => button.remove());
    return { html: container.innerHTML, text: container.textContent };
  });
}"""
GET_CHARACTER_OFFSETS = """(element, text) => {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  while (!walker.nextNode().data.includes(text));
  const start = walker.currentNode.data.indexOf(text);
  return [...text].map((_, index) => {
    const range = new Range();
    range.setStart(walker.currentNode, start + index);
    range.setEnd(walker.currentNode, start + index + 1);
    return range.getBoundingClientRect().left;
  });
}"""


class OutlineParser(HTMLParser):
    """Collects tags, link targets and words, without paragraphs and code blocks' headers."""

    def __init__(self, html):
        super().__init__()
        self.outline = []
        self.feed(re.sub(r'<span class="language">.*?</span>', "", html))

    def handle_starttag(self, tag, attributes):
        if tag not in ("p", "div"):
            self.outline.append((tag, dict(attributes).get("href")))

    def handle_endtag(self, tag):
        if tag not in ("p", "div", "hr"):
            self.outline.append(f"</{tag}>")

    def handle_data(self, data):
        self.outline += data.split()


def render_markdown(page, texts, chunk_length=None):
    return page.evaluate(RENDER, [texts, chunk_length])


def test_ordinary_markdown_renders_as_commonmark(page):
    reference = MarkdownIt("js-default")
    for text, result in zip(MARKDOWN_SAMPLES, render_markdown(page, MARKDOWN_SAMPLES), strict=True):
        expected = OutlineParser(reference.render(text)).outline
        assert OutlineParser(result["html"]).outline == expected


def test_text_that_resembles_markdown_keeps_its_characters(page):
    assert [result["text"] for result in render_markdown(page, LITERAL_SAMPLES)] == LITERAL_SAMPLES


def test_tables_and_lists_keep_their_cells_and_numbers(page):
    table, numbered_list = render_markdown(
        page, ["| A | B |\n|-|-|\n| `int | None` | x | surplus |", "1. a\n1. b\n1945. c"]
    )
    assert re.findall("<td>(.*?)</td>", table["html"]) == [
        '<code dir="ltr">int | None</code>',
        "x | surplus",
    ]
    assert re.findall(r"&quot;(\d+)\. ", numbered_list["html"]) == ["1", "1", "1945"]


def test_random_text_loses_no_word_and_renders_the_same_in_any_chunks(page):
    generator = random.Random(0)
    texts = [
        "".join(
            f"w{index}x" if generator.random() < 0.25 else generator.choice(SOURCE_FRAGMENTS)
            for index in range(40)
        )
        for _ in range(300)
    ]
    for text, result in zip(texts, render_markdown(page, texts), strict=True):
        assert re.findall(r"w\d+x", result["text"]) == re.findall(r"w\d+x", text), text
    texts += MARKDOWN_SAMPLES + LITERAL_SAMPLES
    for chunk_length in (1, 7):
        assert render_markdown(page, texts, chunk_length) == render_markdown(page, texts)


def test_deeply_nested_or_unclosed_markdown_renders(page):
    units = ["> ", "- ", "*a ", "[", "` ``", "| ", "*a* ", "http://", "_a "]
    texts = [unit * 5000 + "end" for unit in units] + ["**a " * 5000 + "end" + " a**" * 5000]
    assert all("end" in result["text"] for result in render_markdown(page, texts))


def test_streaming_reuses_the_nodes_of_earlier_text(page):
    assert page.evaluate("""async () => {
      const container = document.createElement("div");
      const view = new (await import("./markdown.js")).MarkdownView(container);
      view.setText("Intro\\n\\n```\\nline 1\\n");
      const nodes = [...container.querySelectorAll("p, button, code")].map((e) => e.firstChild);
      view.setText("Intro\\n\\n```\\nline 1\\nline 2\\n```\\n\\nEnd");
      return nodes.length === 3 && nodes.every((node) => container.contains(node));
    }""")


def test_indentation_and_direction_are_displayed(client, page):
    arabic, samples = "مرحبا بالعالم", ["(a + 1);", "[b] = 2;", "f(c);"]
    answer = f"{arabic} `{samples[0]}`\n{samples[1]}\n    y\n\n- {arabic}\n  ```\n  {samples[2]}"
    with script_replies(client.served, t.PLAIN, answer):
        complete_turn(page, f"{arabic}\n{samples[1]}")
    content = page.locator(".content")
    assert "\n    y" in content.inner_text()
    cases = [(content, sample) for sample in samples] + [(page.locator(".user"), samples[1])]
    for element, sample in cases:
        offsets = element.evaluate(GET_CHARACTER_OFFSETS, sample)
        assert offsets == sorted(offsets), sample
    offsets = content.evaluate(GET_CHARACTER_OFFSETS, arabic)
    assert offsets[0] > offsets[-1]
