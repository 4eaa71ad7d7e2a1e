// Builds a prompt that fits the context by dropping the oldest turns, by the policy of cli/conversation.py.
import { countTokens } from "./api.js";
import { getSelectedAnswer } from "./chats.js";

const ANSWER_TOKENS = 512; // reserved for the answer, up to a quarter of the context

function getTurnMessages(turn) {
  const { status, content, reasoning } = getSelectedAnswer(turn);
  if (status === "rejected") return []; // it would be rejected again in every later prompt
  const answers = content ? [{ role: "assistant", content, reasoning_content: reasoning }] : [];
  return [{ role: "user", content: turn.content }, ...answers];
}

// Returns the `messages` that prompt for the last of `turns`, and their `droppedTurnCount`.
export async function buildPrompt({ system, turns }, contextLength, signal) {
  const history = turns.slice(0, -1).map(getTurnMessages);
  const getMessages = (startIndex) => [
    ...(system.trim() ? [{ role: "system", content: system }] : []),
    ...history.slice(startIndex).flat(),
    { role: "user", content: turns.at(-1).content },
  ];
  const fitsIn = async (startIndex, maxTokens) => (await countTokens(getMessages(startIndex), signal)) <= maxTokens;

  // Start where the previous prompt did, so that the server reuses its cached prefix.
  const answers = turns.map(getSelectedAnswer);
  const previous = answers.findLast((answer) => answer.content && answer.contextLength === contextLength);
  let startIndex = Math.min(previous?.droppedTurnCount ?? 0, history.length);
  const isRetryAfterOverflow = answers.at(-1).totalTokens >= contextLength;
  const reservedTokens = isRetryAfterOverflow ? contextLength / 2 : Math.min(ANSWER_TOKENS, contextLength / 4);
  if (startIndex < history.length && !(await fitsIn(startIndex, contextLength - reservedTokens))) {
    // The remaining turns must be prefilled again, so free half the context, which lasts several turns.
    startIndex++;
    for (let endIndex = history.length; startIndex < endIndex; ) {
      const middleIndex = (startIndex + endIndex) >> 1;
      if (await fitsIn(middleIndex, contextLength / 2)) endIndex = middleIndex;
      else startIndex = middleIndex + 1;
    }
  }
  return { messages: getMessages(startIndex), droppedTurnCount: startIndex };
}
