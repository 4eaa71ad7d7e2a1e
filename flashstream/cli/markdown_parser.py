"""CommonMark, restricted so that code, arithmetic and paths outside backticks keep their text."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline, emphasis

# `>>> x`, `>= 1`, or a block marker with no content, such as the answer `42.`
_LITERAL_LINE = re.compile(r">[^\s>]|>>>|([-+*>]|#+|\d+[.)])\s*$")
_DELIMITER_RUN = re.compile(r"\*+|_+")
# Emphasis starts and ends at word boundaries, unlike the `*` of `2*3*4`, `*.py` or `(*args)`.
_EMPHASIS = re.compile(
    r"""
    # Bold may touch a letter of a script that has no spaces.
    (?<![A-Za-z0-9_*/\\)\]}.])(\*\*\*?|(?<![\w"'])[*_])(?=[\w`\[("“])(?!_)
    (?:(?!\1).)*?(?<![\s(\[{/\\_])
    \1(?![A-Za-z0-9_*]|\.\w)
    """,
    re.VERBOSE,
)


def _parse_literal_line(state: StateBlock, index: int, _end: int, _silent: bool) -> bool:
    line = state.src[state.bMarks[index] + state.tShift[index] : state.eMarks[index]]
    if not _LITERAL_LINE.match(line):
        return False
    state.line = index + 1
    state.push("paragraph_open", "p", 1).map = [index, state.line]
    token = state.push("inline", "", 0)
    token.content, token.children = line, []
    state.push("paragraph_close", "p", -1)
    return True


def _parse_delimiter(state: StateInline, silent: bool) -> bool:
    """Pass a run of `*` or `_` to CommonMark's rule only if it opens or closes `_EMPHASIS`."""
    if silent or not (run := _DELIMITER_RUN.match(state.src, state.pos, state.posMax)):
        return False
    closing_offsets = state.env.setdefault(state.src, set())
    if span := _EMPHASIS.match(state.src, state.pos):
        closing_offsets.add(span.end())
    if span or run.end() in closing_offsets:
        return emphasis.tokenize(state, silent)
    state.pending, state.pos = state.pending + run[0], run.end()
    return True


PARSER = MarkdownIt(options_update={"html": False}).enable(["table", "strikethrough"])
# Each removes characters: backslashes, `&amp;`, indentation, `[1]: url`, `===` or `f[0](x)`.
PARSER.disable(["escape", "entity", "newline", "reference", "lheading", "link", "image"])
PARSER.block.ruler.before("blockquote", "literal_line", _parse_literal_line)
PARSER.inline.ruler.at("emphasis", _parse_delimiter)
