// Streams answers into their records, independently of which chat is displayed.
import * as api from "./api.js";
import { TAB_ID, createTimestamp, getChat } from "./chats.js";
import { buildPrompt } from "./context.js";
import * as storage from "./storage.js";
import { throttleCallback } from "./throttle.js";

const generations = new Map(); // chat id -> the Generation that this tab is running

class Generation {
  #controller = new AbortController();
  #recordName = `answer/${storage.createId()}`;
  #chat; // a snapshot from before this answer
  #answer;

  constructor(chat) {
    this.#chat = chat;
    this.#answer = {
      content: "",
      reasoning: "",
      status: "streaming",
      turnId: chat.turns.at(-1).id,
      tabId: TAB_ID,
      createdAt: createTimestamp(chat.id),
    };
  }

  #save() {
    storage.writeRecord(this.#chat.id, this.#recordName, { ...this.#answer, heartbeatAt: Date.now() });
  }

  // Returns the final status.
  async #stream(onModel) {
    const { signal } = this.#controller;
    const answer = this.#answer;
    const scheduleSave = throttleCallback(() => signal.aborted || this.#save());
    const model = await api.fetchModel(signal); // the server may have restarted with another
    onModel(model);
    const { contextLength } = model;
    const { messages, droppedTurnCount } = await buildPrompt(this.#chat, contextLength, signal);
    let status = "complete";
    for await (const chunk of api.streamCompletion(messages, signal)) {
      const choice = chunk.choices?.[0];
      if (choice?.finish_reason === "length") status = "length";
      answer.reasoning += choice?.delta.reasoning_content ?? "";
      answer.content += choice?.delta.content ?? "";
      answer.progress = chunk.prompt_progress ?? answer.progress;
      answer.timings ??= chunk.timings;
      answer.totalTokens ??= chunk.usage?.total_tokens;
      Object.assign(answer, { contextLength, droppedTurnCount });
      scheduleSave();
    }
    return status;
  }

  async run(onModel) {
    this.#save();
    try {
      this.finish(await this.#stream(onModel));
    } catch (error) {
      if (this.#controller.signal.aborted) return;
      this.finish([400, 413].includes(error.status) ? "rejected" : "failed");
      throw error;
    }
  }

  finish(status) {
    if (this.#controller.signal.aborted) return;
    this.#controller.abort();
    generations.delete(this.#chat.id);
    Object.assign(this.#answer, { status, progress: undefined });
    this.#save();
  }
}

export const isGenerating = (chatId) => generations.has(chatId);
export const stopGeneration = (chatId) => generations.get(chatId)?.finish("stopped");
export const stopAllGenerations = () => generations.keys().forEach(stopGeneration);

// Adds an answer to the chat's last turn. Resolves when it ends or is stopped, and rejects if it fails.
export function generateAnswer(chatId, onModel) {
  const generation = new Generation(getChat(chatId));
  generations.set(chatId, generation);
  return generation.run(onModel);
}

storage.addChangeListener((chatId) => storage.isDeleted(chatId) && stopGeneration(chatId));
