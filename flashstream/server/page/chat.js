// The entry point: renders the current chat from its records, and handles the controls.
import * as api from "./api.js";
import { HEARTBEAT_TIMEOUT_MS, getChat, getSelectedAnswer, isStreaming, listChats, writeContent } from "./chats.js";
import { KeyedList, getElement, setText } from "./dom.js";
import { Draft } from "./draft.js";
import { generateAnswer, isGenerating, stopAllGenerations, stopGeneration } from "./generation.js";
import { ChatRow } from "./sidebar.js";
import * as storage from "./storage.js";
import { throttleCallback } from "./throttle.js";
import { TurnView } from "./turn.js";

const AUTOSCROLL_MARGIN_PX = 40;
const STORAGE_ERROR =
  "The browser's storage is full or blocked, so the latest changes exist only in this tab. " +
  "Delete old chats, or copy what you need, before you close it.";

let chatId;
let turnList;
let heartbeatTimer;
const errorMessages = new Map(); // chat id -> message
const unauthorizedChatIds = new Set(); // retried once the user enters the API key
const draft = new Draft(getElement("prompt"));
const chatList = new KeyedList(
  getElement("list"),
  (id) => new ChatRow({ onOpen: () => openChat(id), onDelete: () => deleteChat(id) }),
);

function scrollToEnd() {
  getElement("scroller").scrollTop = getElement("scroller").scrollHeight;
}

function renderTurns({ turns }) {
  const answers = turns.map(getSelectedAnswer);
  let previousDroppedCount = 0;
  turnList.setItems(turns).forEach((view, index) => {
    view.render(turns[index], { canRetry: index === turns.length - 1 && !isGenerating(chatId), previousDroppedCount });
    previousDroppedCount = answers[index].droppedTurnCount ?? previousDroppedCount;
  });
  clearTimeout(heartbeatTimer);
  if (answers.some(isStreaming)) heartbeatTimer = setTimeout(renderPage, HEARTBEAT_TIMEOUT_MS);
}

function renderPage() {
  const { scrollHeight, scrollTop, clientHeight } = getElement("scroller");
  const chat = getChat(chatId);
  const chats = listChats();
  chatList.setItems(chats).forEach((row, index) => row.render(chats[index], chats[index].id === chatId));
  renderTurns(chat);
  setText(getElement("error"), errorMessages.get(chatId) ?? "");
  setText(getElement("storage-error"), storage.hasUnsavedRecords() ? STORAGE_ERROR : "");
  // Stop appears beside Send, not in its position, so that a double-click never hits both.
  if (!isGenerating(chatId) && document.activeElement === getElement("stop")) getElement("prompt").focus();
  getElement("stop").hidden = !isGenerating(chatId);
  getElement("send").disabled = isGenerating(chatId);
  if (scrollHeight - scrollTop - clientHeight < AUTOSCROLL_MARGIN_PX) scrollToEnd();
}

const scheduleRender = throttleCallback(renderPage);

function renderSystemMessage() {
  const { system } = getChat(chatId);
  if (getElement("system").value !== system) getElement("system").value = system;
}

function createTurnView(turnId) {
  return new TurnView({
    onRetry: () => requestAnswer(chatId),
    onSelect: (answerId) => {
      writeContent(chatId, `selection/${turnId}`, answerId);
      renderPage();
    },
  });
}

function openChat(id) {
  if (id !== chatId) {
    draft.load(id);
    chatId = id;
    getElement("messages").replaceChildren();
    turnList = new KeyedList(getElement("messages"), createTurnView);
  }
  history.replaceState(null, "", `#${id}`);
  getElement("menu").ariaExpanded = "false";
  getElement("instructions").open = Boolean(getChat(id).system);
  renderSystemMessage();
  renderPage();
  scrollToEnd();
  getElement("prompt").focus();
}

function openChatFromUrl() {
  const id = location.hash.slice(1);
  openChat(/^[\w-]{1,64}$/.test(id) && !storage.isDeleted(id) ? id : storage.createId());
}

// The new chat inherits the system message. An unused chat with that message is reused.
function openNewChat() {
  const { system } = getChat(chatId);
  const unusedChat = listChats().find((chat) => chat.system === system && !chat.turns.length && !chat.draft);
  const id = unusedChat?.id ?? storage.createId();
  if (system) writeContent(id, "system", system);
  openChat(id);
}

function deleteChat(id) {
  if (id === chatId) openChat(storage.createId());
  storage.deleteChat(id);
  renderPage();
}

// Another tab deleted the current chat. Text typed in this tab moves to a new one.
function leaveDeletedChat() {
  const text = draft.isEdited ? getElement("prompt").value : "";
  const id = storage.createId();
  draft.isEdited = false;
  errorMessages.set(id, "That chat was deleted in another tab.");
  openChat(id);
  draft.setText(text);
}

function formatError(error, { system }) {
  if (error instanceof TypeError) return "The server cannot be reached."; // how fetch reports it
  if (!error.isTooLong) return `Error: ${error.message}`;
  const subject = system.trim() ? "This message and the system message are" : "This message is";
  return `${subject} too long, even with no earlier turns. The server reported: ${error.message}`;
}

function reportError(error, id) {
  if (error.status === 401) {
    setText(getElement("key-reason"), api.hasKey() ? "That key is wrong." : "This server needs its API key.");
    getElement("key-dialog").showModal();
  } else {
    errorMessages.set(id, formatError(error, getChat(id)));
  }
  renderPage();
}

const showModel = ({ name }) => setText(getElement("model"), name);
const loadModel = () => api.fetchModel().then(showModel, (error) => reportError(error, chatId));

async function requestAnswer(id) {
  if (isGenerating(id) || !getChat(id).turns.length) return;
  errorMessages.delete(id);
  unauthorizedChatIds.delete(id);
  const completion = generateAnswer(id, showModel);
  if (id === chatId) {
    setText(getElement("status"), "");
    getElement("prompt").focus();
    renderPage();
    scrollToEnd();
  }
  try {
    await completion;
    renderPage();
    // For screen readers, which would otherwise announce every token or none.
    const answerElement = document.querySelector("#messages > :last-child .content");
    if (id === chatId && answerElement) setText(getElement("status"), answerElement.innerText);
  } catch (error) {
    if (error.status === 401) unauthorizedChatIds.add(id);
    reportError(error, id);
  }
}

function sendMessage() {
  const content = getElement("prompt").value;
  if (isGenerating(chatId) || !content.trim()) return;
  draft.setText("");
  writeContent(chatId, `turn/${storage.createId()}`, content);
  requestAnswer(chatId);
}

getElement("composer").onsubmit = (event) => {
  event.preventDefault();
  sendMessage();
};
getElement("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  // A phone has no Shift+Enter, so there Enter inserts a newline.
  if (matchMedia("(hover: none) and (pointer: coarse)").matches) return;
  event.preventDefault();
  sendMessage();
};
getElement("key-form").onsubmit = (event) => {
  event.preventDefault();
  api.setKey(getElement("key").value.trim());
  getElement("key").value = "";
  getElement("key-dialog").close();
  unauthorizedChatIds.forEach(requestAnswer);
  loadModel();
};
getElement("system").oninput = ({ target }) => writeContent(chatId, "system", target.value);
getElement("stop").onclick = () => stopGeneration(chatId);
getElement("new").onclick = openNewChat;
getElement("menu").onclick = ({ target }) => (target.ariaExpanded = String(target.ariaExpanded !== "true"));
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) stopGeneration(chatId);
});
addEventListener("hashchange", openChatFromUrl);
addEventListener("beforeunload", (event) => {
  storage.retryUnsavedRecords();
  if (storage.hasUnsavedRecords()) event.preventDefault();
});
addEventListener("pagehide", () => {
  stopAllGenerations();
  draft.save();
});

openChatFromUrl();
storage.addChangeListener((id) => {
  if (id === chatId && storage.isDeleted(id)) leaveDeletedChat();
  else if (id === chatId) renderSystemMessage();
  scheduleRender();
});
loadModel();
