// One row of the list of chats.
import { createElement, setText } from "./dom.js";

const TITLE_LENGTH = 60;

export class ChatRow {
  #openButton = createElement("button", [], { className: "open", dir: "auto" });
  #deleteButton = createElement("button", ["×"]);
  element = createElement("li", [this.#openButton, this.#deleteButton]);
  #chat;
  #isCurrent;

  constructor({ onOpen, onDelete }) {
    this.#openButton.onclick = onOpen;
    this.#deleteButton.onclick = () => confirm(`Delete "${this.#openButton.textContent}"?`) && onDelete();
  }

  render(chat, isCurrent) {
    if (chat === this.#chat && isCurrent === this.#isCurrent) return;
    this.#chat = chat;
    this.#isCurrent = isCurrent;
    const text = chat.turns[0]?.content ?? `Draft: ${chat.draft?.content ?? chat.system}`;
    const title = text.trim().slice(0, TITLE_LENGTH);
    setText(this.#openButton, title);
    this.#openButton.ariaCurrent = String(isCurrent);
    this.#deleteButton.ariaLabel = `Delete ${title}`;
  }
}
