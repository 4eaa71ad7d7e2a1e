// The records of all chats: an in-memory copy of localStorage, synchronized across tabs.
//
// localStorage has no transactions, so each message is a record under its own key, and no tab
// rewrites another's. It is used because its writes are synchronous, and so survive a closing tab.

const RECORD_KEY = /^flashstream\/([\w-]+)\/(.+)$/;
const LEGACY_KEY = /^flashstream-chat-([\w-]+)$/; // version 0.3 stored a chat under one key
export const LEGACY = "legacy";
const TOMBSTONE = "deleted"; // outlives a chat, so that a late write cannot restore it

const recordsByChat = new Map(); // chat id -> record name -> record
const unsavedRecords = new Map(); // key -> record that localStorage rejected
const listeners = [];

const getKey = (chatId, name) => (name === LEGACY ? `flashstream-chat-${chatId}` : `flashstream/${chatId}/${name}`);
const notifyListeners = (chatId) => listeners.forEach((listener) => listener(chatId));

export const createId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");
export const addChangeListener = (listener) => listeners.push(listener);
export const getChatIds = () => [...recordsByChat.keys()];
export const getRecords = (chatId) => recordsByChat.get(chatId) ?? new Map();
export const isDeleted = (chatId) => getRecords(chatId).has(TOMBSTONE);
export const hasUnsavedRecords = () => unsavedRecords.size > 0;

// Returns undefined if `operation` throws: storage is full or blocked, or a record is corrupt.
export function tryStorage(operation) {
  try {
    return operation();
  } catch {
    return undefined;
  }
}

function cacheRecord(chatId, name, record) {
  if (!recordsByChat.has(chatId)) recordsByChat.set(chatId, new Map());
  if (record) getRecords(chatId).set(name, record);
  else getRecords(chatId).delete(name);
}

function persistRecord(key, record) {
  unsavedRecords.set(key, record);
  tryStorage(() => {
    localStorage.setItem(key, JSON.stringify(record));
    unsavedRecords.delete(key);
  });
}

function eraseRecord(chatId, name) {
  cacheRecord(chatId, name, null);
  unsavedRecords.delete(getKey(chatId, name));
  tryStorage(() => localStorage.removeItem(getKey(chatId, name)));
}

function purgeChat(chatId) {
  for (const name of getRecords(chatId).keys()) if (name !== TOMBSTONE) eraseRecord(chatId, name);
}

export function retryUnsavedRecords() {
  for (const [key, record] of [...unsavedRecords]) persistRecord(key, record);
}

// Returns whether localStorage accepted `record`.
export function writeRecord(chatId, name, record) {
  if (isDeleted(chatId)) return false;
  cacheRecord(chatId, name, record);
  persistRecord(getKey(chatId, name), record);
  notifyListeners(chatId);
  return !unsavedRecords.has(getKey(chatId, name));
}

export function removeRecord(chatId, name) {
  eraseRecord(chatId, name);
  notifyListeners(chatId);
}

export function deleteChat(chatId) {
  purgeChat(chatId); // first, to free the space for the tombstone
  writeRecord(chatId, TOMBSTONE, {});
  retryUnsavedRecords();
}

function loadKey(key) {
  const [, chatId, name = LEGACY] = RECORD_KEY.exec(key) ?? LEGACY_KEY.exec(key) ?? [];
  if (!chatId || unsavedRecords.has(key)) return;
  cacheRecord(chatId, name, tryStorage(() => JSON.parse(localStorage.getItem(key))));
  if (isDeleted(chatId)) purgeChat(chatId);
  notifyListeners(chatId);
}

function loadAllKeys() {
  const cachedKeys = getChatIds().flatMap((id) => [...getRecords(id).keys()].map((name) => getKey(id, name)));
  new Set([...cachedKeys, ...(tryStorage(() => Object.keys(localStorage)) ?? [])]).forEach(loadKey);
}

loadAllKeys();
addEventListener("storage", ({ key }) => {
  if (key === null) loadAllKeys(); // localStorage was cleared
  else loadKey(key);
  if (key?.endsWith(`/${TOMBSTONE}`)) retryUnsavedRecords();
});
// A page in the back/forward cache receives no storage events.
addEventListener("pageshow", (event) => event.persisted && loadAllKeys());
