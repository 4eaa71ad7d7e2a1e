// markdown-it, restricted so that code, arithmetic and paths outside backticks keep their characters.
import MarkdownIt from "./markdown-it-15.3.0.min.js";

const MAX_BLOCK_DEPTH = 24; // markdown-it discards the content past its own limit
// `>>> x`, `>= 1`, or a block marker with no content, such as the answer `42.`
const LITERAL_LINE = /^(?:>[^\s>]|>>>|(?:[-+*>]|#+|\d+[.)])\s*$)/;
const TABLE_CELL = /((?:`[^`]*`|\\\||[^|])*)(?:\||$)/g;

// The characters that may start and end an emphasized span: not those of `*.py`, `(*)` or `src/*`.
const SPAN_START = /^(?!\/\*)[^\s.,;)\]}]/;
const SPAN_END = /[^\s([{/\\]$/;
// The characters that may precede an opening delimiter, and follow a closing one.
const OPENING_BOUNDARY = /(?:^|[\s\p{Ps}\p{Pi}"'*_~]|[^\p{ASCII}\p{L}\p{N}\p{M}])$/u;
const CLOSING_BOUNDARY = /^(?:$|[\s\p{Pe}\p{Pf}\p{Pd}"'*_~]|[.,:;!?](?![\w*])|[^\p{ASCII}\p{L}\p{N}])/u;
// A bold span may also touch a slash, or a script that attaches text with no space.
const BOLD_BOUNDARY = /[/\p{scx=Han}\p{scx=Hira}\p{scx=Kana}\p{scx=Hang}\p{scx=Thai}\p{scx=Arab}\p{scx=Hebr}]/u;
// A delimiter and a later one of its length: on the same line, unless it is doubled.
const DELIMITER_PAIR = /\*\*.*?\*\*|~~.*?~~|\*[^\n*]+\*|_[^\n_]*_(?!\w)/sy;

const parser = new MarkdownIt({ linkify: true });
// Each of these rules removes characters: backslashes, `&amp;`, indentation, `[1]: url` and `===`.
// An image stays a link, as fetching it would disclose the chat to its host.
parser.disable(["escape", "entity", "newline", "reference", "lheading", "image"]);
parser.linkify.set({ fuzzyEmail: false }); // `a@b.py` is a matmul
parser.validateLink = (url) => /^(?:https?:\/\/|mailto:)/i.test(url);
parser.normalizeLinkText = (url) => url;

// Keeps `int *p;`, `**kwargs` and `_private_name` from pairing with a delimiter further on.
function hasCloser(source, start) {
  DELIMITER_PAIR.lastIndex = start;
  return DELIMITER_PAIR.test(source);
}

// CommonMark also accepts delimiters inside a word, as in `2*3*4`, the `__` of `__init__`, and a quoted `"*"`.
parser.inline.State = class extends parser.inline.State {
  scanDelims(start, canSplitWord) {
    const { length } = super.scanDelims(start, canSplitWord);
    const before = this.src.slice(Math.max(0, start - 2), start);
    const after = this.src.slice(start + length, start + length + 2);
    const isQuoted = /["']$/.test(before) && after[0] === before.at(-1);
    const isGlob = length === 1 && /(?:\w[-_]|(?<!\*)\*)$/.test(before); // `mock_*` or `*_test`
    const isDunder = this.src.startsWith("__", start);
    if (isQuoted || isGlob || isDunder) return { can_open: false, can_close: false, length };
    const isBoldBoundary = (character = "") => length > 1 && BOLD_BOUNDARY.test(character);
    const isAtWordStart = SPAN_START.test(after) && (OPENING_BOUNDARY.test(before) || isBoldBoundary(before.at(-1)));
    const isAtWordEnd = SPAN_END.test(before) && (CLOSING_BOUNDARY.test(after) || isBoldBoundary(after[0]));
    return { can_open: isAtWordStart && hasCloser(this.src, start), can_close: isAtWordEnd, length };
  }
};

function parseLiteralLine(state, lineIndex) {
  const line = state.src.slice(state.bMarks[lineIndex] + state.tShift[lineIndex], state.eMarks[lineIndex]);
  if (state.level < MAX_BLOCK_DEPTH && !LITERAL_LINE.test(line)) return false;
  state.line = lineIndex + 1;
  state.push("paragraph_open", "p", 1).map = [lineIndex, state.line];
  Object.assign(state.push("inline", "", 0), { content: line, children: [] });
  state.push("paragraph_close", "p", -1);
  return true;
}

// markdown-it splits a row at a `|` inside backticks, and discards the cells past the header's count.
function restoreCells(cellTokens, line) {
  const row = line.replace(/^[\s>]*\|?/, "").trimEnd();
  const cells = Array.from(row.matchAll(TABLE_CELL), (match) => match[1]).slice(0, -1);
  if (cells.length < cellTokens.length) return;
  cells.push(cells.splice(cellTokens.length - 1).join("|"));
  cellTokens.forEach((token, index) => (token.content = cells[index].trim().replaceAll("\\|", "|")));
}

// Restores the indentation and the table cells that the block rules removed.
function restoreSource({ src, tokens }) {
  const lines = src.split("\n");
  tokens.forEach((token, index) => {
    if (token.type === "code_block") {
      token.content = token.content.replace(/^(?=.)/gm, "    ");
    } else if (token.type === "paragraph_open" && token.level === 0) {
      tokens[index + 1].content = (lines[token.map[0]].match(/^ {2,}/)?.[0] ?? "") + tokens[index + 1].content;
    } else if (token.type === "tr_open") {
      const cellTokens = []; // a cell is three tokens: open, inline and close
      for (let cell = index + 1; tokens[cell].type === "td_open"; cell += 3) cellTokens.push(tokens[cell + 1]);
      if (cellTokens.length) restoreCells(cellTokens, lines[token.map[0]]);
    }
  });
}

parser.block.ruler.before("blockquote", "literal_line", parseLiteralLine);
parser.core.ruler.after("block", "restore_source", restoreSource);

export const parseMarkdown = (text) => parser.parse(text, {});
