// The server's API. Its key is kept only until the tab closes.
import { tryStorage } from "./storage.js";

const KEY_NAME = "flashstream-key";
let apiKey = tryStorage(() => sessionStorage.getItem(KEY_NAME)) ?? "";

class ApiError extends Error {
  constructor({ message, code }, status) {
    super(message);
    this.status = status;
    this.isTooLong = status === 413 || code === "context_length_exceeded";
  }
}

export const hasKey = () => Boolean(apiKey);

export function setKey(key) {
  apiKey = key;
  tryStorage(() => sessionStorage.setItem(KEY_NAME, key));
}

// A GET, or with `payload` a POST.
async function sendRequest(path, payload, signal) {
  // A header value is a byte string, and the server compares the key's UTF-8 bytes.
  const encodedKey = String.fromCharCode(...new TextEncoder().encode(apiKey));
  const headers = { Authorization: `Bearer ${encodedKey}`, "Content-Type": "application/json" };
  const body = JSON.stringify(payload, (_, value) => (typeof value === "string" ? value.toWellFormed() : value));
  const response = await fetch(`v1/${path}`, { method: body ? "POST" : "GET", headers, body, signal });
  if (response.ok) return response;
  const errorBody = await response.json().catch(() => null);
  throw new ApiError(errorBody?.error ?? { message: `the server returned status ${response.status}` }, response.status);
}

export async function fetchModel(signal) {
  const [model] = (await (await sendRequest("models", undefined, signal)).json()).data;
  return { name: model.id, contextLength: model.max_model_len };
}

// Returns the token count of the prompt for `messages`, or Infinity if the request is too large.
export async function countTokens(messages, signal) {
  const toBlocks = ({ role, content, reasoning_content: thinking }) => ({
    role,
    content: [...(thinking ? [{ type: "thinking", thinking }] : []), { type: "text", text: content }],
  });
  const system = messages.find(({ role }) => role === "system")?.content;
  const payload = { system, messages: messages.filter(({ role }) => role !== "system").map(toBlocks) };
  try {
    return (await (await sendRequest("messages/count_tokens", payload, signal)).json()).input_tokens;
  } catch (error) {
    if (error.isTooLong) return Infinity;
    throw error;
  }
}

// Yields the chunks of a chat completion, and an empty object for each keep-alive comment.
export async function* streamCompletion(messages, signal) {
  const payload = { messages, stream: true, stream_options: { include_usage: true }, return_progress: true };
  const response = await sendRequest("chat/completions", payload, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (let result; !(result = await reader.read()).done; ) {
    const events = (buffer + result.value).split("\n\n");
    buffer = events.pop();
    for (const event of events) {
      signal.throwIfAborted();
      if (event === "data: [DONE]") return;
      const chunk = event.startsWith("data: ") ? JSON.parse(event.slice("data: ".length)) : {};
      if (chunk.error) throw new ApiError(chunk.error);
      yield chunk;
    }
  }
  throw new ApiError({ message: "the stream ended before the answer was complete" });
}
