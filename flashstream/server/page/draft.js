// Persists the unsent text of a textarea. Each tab writes its own record, so tabs never overwrite a draft.
import { TAB_ID, getChat, writeContent } from "./chats.js";
import { getRecords, removeRecord } from "./storage.js";

const RECORD_NAME = `draft/${TAB_ID}`;

export class Draft {
  #textarea;
  #chatId = null;
  #inheritedName = null; // another tab's or page load's record, which the first edit supersedes
  isEdited = false;

  constructor(textarea) {
    this.#textarea = textarea;
    textarea.addEventListener("input", () => this.setText(textarea.value));
  }

  load(chatId) {
    this.save();
    const ownDraft = getRecords(chatId).get(RECORD_NAME);
    const draft = ownDraft ?? getChat(chatId).draft;
    this.#chatId = chatId;
    this.#inheritedName = draft && !ownDraft ? `draft/${draft.id}` : null;
    this.isEdited = Boolean(ownDraft);
    this.#textarea.value = draft?.content ?? "";
  }

  setText(text) {
    if (this.#textarea.value !== text) this.#textarea.value = text;
    this.isEdited = true;
    this.save();
  }

  // Also called on unload: that makes this draft the most recent, which a reload then restores.
  save() {
    if (!this.isEdited) return;
    const text = this.#textarea.value;
    if (!text) removeRecord(this.#chatId, RECORD_NAME);
    else if (!writeContent(this.#chatId, RECORD_NAME, text)) return;
    if (this.#inheritedName) removeRecord(this.#chatId, this.#inheritedName);
    this.#inheritedName = null;
  }
}
