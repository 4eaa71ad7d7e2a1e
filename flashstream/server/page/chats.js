// Assembles chats from their records. Each record has a string `content` and a `createdAt`:
//
//   system          the system message
//   draft/ID        unsent text
//   turn/ID         a user message
//   answer/ID       one attempt to answer the turn `turnId`; a retry adds another
//   selection/ID    the id of the answer that the user selected for turn ID
import * as storage from "./storage.js";

export const TAB_ID = storage.createId();
export const HEARTBEAT_TIMEOUT_MS = 10_000; // the server sends an event at least every 2 s
const LEGACY_STATUSES = { "": "complete", failed: "failed", "cut off at the limit of tokens": "length" };

const chatCache = new Map();
storage.addChangeListener((chatId) => chatCache.delete(chatId));

// Returns the [name, record] entries of a chat that version 0.3 stored.
function convertLegacyChat({ system, messages, saved }) {
  const entries = messages.map(({ role, content, reasoning_content, ending = "", timings }, index) => {
    const createdAt = saved - messages.length + index;
    if (role === "user") return [`turn/${index}`, { content, createdAt }];
    const status = messages[index - 1]?.refused ? "rejected" : (LEGACY_STATUSES[ending] ?? "stopped");
    const turnId = String(index - 1);
    return [`answer/${index}`, { content, createdAt, turnId, status, timings, reasoning: reasoning_content }];
  });
  return [["system", { content: system, createdAt: saved }], ...entries];
}

function assembleChat(id) {
  const storedRecords = storage.getRecords(id);
  const legacyChat = storedRecords.get(storage.LEGACY);
  const legacyEntries = legacyChat && storage.tryStorage(() => convertLegacyChat(legacyChat));
  const records = [...new Map([...(legacyEntries ?? []), ...storedRecords])]
    .filter(([, record]) => typeof record.content === "string")
    .map(([name, record]) => ({ ...record, kind: name.split("/")[0], id: name.split("/")[1] }))
    .sort((left, right) => left.createdAt - right.createdAt || (left.id < right.id ? -1 : 1));
  const recordsByKind = Object.groupBy(records, ({ kind }) => kind);
  const { system = [], draft = [], turn = [], answer = [], selection = [] } = recordsByKind;
  const answersByTurn = Map.groupBy(answer, ({ turnId }) => turnId);
  const selectionsByTurn = new Map(selection.map((record) => [record.id, record]));
  return {
    id,
    system: system[0]?.content ?? "",
    draft: draft.at(-1),
    turns: turn.map((record) => ({
      ...record,
      answers: answersByTurn.get(record.id) ?? [],
      selection: selectionsByTurn.get(record.id),
    })),
    // Typing in a chat must not reorder the list under the pointer.
    activeAt: (turn.at(-1) ?? records.at(-1))?.createdAt,
    lastTimestamp: records.at(-1)?.createdAt || 0,
  };
}

export function getChat(id) {
  if (!chatCache.has(id)) chatCache.set(id, assembleChat(id));
  return chatCache.get(id);
}

// Returns the chats that have content, most recent first.
export function listChats() {
  return storage
    .getChatIds()
    .map(getChat)
    .filter((chat) => chat.turns.length || chat.draft || chat.system)
    .sort((left, right) => right.activeAt - left.activeAt);
}

// Later than every record of the chat, even if the system clock was set back.
export const createTimestamp = (chatId) => Math.max(Date.now(), getChat(chatId).lastTimestamp + 1);

// Returns whether the record was persisted.
export function writeContent(chatId, name, content) {
  return storage.writeRecord(chatId, name, { content, createdAt: createTimestamp(chatId) });
}

// A tab that crashed leaves the status "streaming", and no further heartbeat.
export function isStreaming({ status, tabId, heartbeatAt }) {
  return status === "streaming" && (tabId === TAB_ID || Date.now() - heartbeatAt < HEARTBEAT_TIMEOUT_MS);
}

export const getVersions = (turn) => turn.answers.filter((answer) => answer.content || answer.reasoning);

// Returns the answer to display and to send in later prompts. A retry replaces it only by finishing.
export function getSelectedAnswer(turn) {
  const { answers, selection } = turn;
  const isFinished = ({ status, content }) => content && ["complete", "length"].includes(status);
  const isPreferred = (answer) =>
    answer.id === selection?.content || (isFinished(answer) && answer.createdAt > (selection?.createdAt ?? 0));
  return (
    answers.findLast(isStreaming) ??
    answers.findLast(isPreferred) ??
    answers.findLast((answer) => answer.content) ??
    getVersions(turn).at(-1) ??
    answers.at(-1) ?? { content: "", status: "stopped" }
  );
}
