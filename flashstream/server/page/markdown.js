// Renders Markdown tokens as DOM nodes, incrementally while the text streams.
import { cloneTemplate, createElement, patchNodes } from "./dom.js";
import { parseMarkdown } from "./markdown-parser.js";

const MAX_INLINE_DEPTH = 16; // deeper emphasis stays text
const AUTO_DIRECTION_TAGS = ["ul", "ol", "blockquote", "table"];

function createCodeBlock({ info, content }) {
  const block = cloneTemplate("code-block");
  block.querySelector(".language").textContent = info;
  block.querySelector("code").textContent = content.replace(/\n$/, "");
  return block;
}

function createContainer(token, parent) {
  const element = createElement(token.tag);
  if (AUTO_DIRECTION_TAGS.includes(token.tag)) element.dir = "auto";
  if (token.attrGet("style")) element.style.cssText = token.attrGet("style"); // a column's alignment
  if (token.tag === "a") {
    const href = token.attrGet("href");
    const title = [token.attrGet("title"), href].filter(Boolean).join("\n");
    Object.assign(element, { href, title, target: "_blank", rel: "noreferrer" });
  }
  if (token.tag === "li" && (token.info || token.markup === "+")) {
    // The marker as written: the browser would renumber the items, and clip a wide number.
    element.style.listStyleType = `"${token.info}${token.markup} "`;
    if (token.info.length > 2) parent.style.paddingInlineStart = `${token.info.length + 2}ch`;
  }
  return element;
}

function closeLink(link) {
  const href = link.getAttribute("href");
  if (!href) link.replaceWith("[", ...link.childNodes, "]()"); // a call such as `handlers[0]()`
  else if (!link.hasChildNodes()) link.append(href);
}

function appendTokens(root, tokens, maxDepth = Infinity) {
  const stack = [root];
  let depth = 0;
  for (const token of tokens) {
    const parent = stack.at(-1);
    depth += token.nesting;
    if (token.nesting && depth + (token.nesting < 0) > maxDepth && token.tag !== "a") parent.append(token.markup);
    else if (token.nesting > 0) stack.push(parent.appendChild(createContainer(token, parent)));
    else if (token.type === "link_close") closeLink(stack.pop());
    else if (token.nesting < 0) stack.pop();
    else if (token.type === "inline") appendTokens(parent, token.children, MAX_INLINE_DEPTH);
    else if (token.type === "code_inline") parent.append(createElement("code", [token.content], { dir: "ltr" }));
    else if (token.tag === "code") parent.append(createCodeBlock(token));
    else if (token.tag === "hr") parent.append(createElement("hr"));
    else if (token.content) parent.append(token.content);
  }
}

export class MarkdownView {
  #container;
  #text = "";
  // Appended text can change only the last two top-level blocks, so only those are parsed again.
  #tailText = "";
  #tailNodes = [];

  constructor(container) {
    this.#container = container;
  }

  setText(text) {
    if (text === this.#text) return;
    if (!text.startsWith(this.#text)) {
      this.#text = this.#tailText = "";
      this.#tailNodes = [...this.#container.childNodes];
    }
    const source = this.#tailText + text.slice(this.#text.length);
    const tokens = parseMarkdown(source);
    const fragment = new DocumentFragment();
    appendTokens(fragment, tokens);
    this.#tailNodes = patchNodes(this.#container, this.#tailNodes, [...fragment.childNodes]).slice(-2);
    const tailLineIndex = tokens.filter((token) => token.level === 0 && token.map).at(-2)?.map[0] ?? 0;
    this.#tailText = source.split(/(?<=\n|\r(?!\n))/).slice(tailLineIndex).join("");
    this.#text = text;
  }
}
