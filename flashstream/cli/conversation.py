"""The terminal chat's messages: truncation to the context, saving and loading."""

import json
from bisect import bisect_left
from pathlib import Path
from typing import Any

from flashstream.chat.chat_model import ChatModel
from flashstream.errors import ContextError, FlashStreamError
from flashstream.utils.files import read_text_file, write_atomically

RESERVED_ANSWER_TOKENS = 512  # at most a quarter of the context
Messages = list[dict[str, Any]]


def _describe_json_error(error: json.JSONDecodeError) -> str:
    before = error.doc[: error.pos].rstrip()
    # Before Python 3.13, the error for a trailing comma points at the bracket after it.
    if before.endswith(",") and error.doc.startswith(("]", "}"), error.pos):
        error = json.JSONDecodeError("A trailing comma", error.doc, len(before) - 1)
    return f"its JSON is invalid at line {error.lineno}, column {error.colno}: {error.msg}"


def read_messages(path: Path) -> Messages:
    try:
        messages = json.loads(read_text_file(path))
        if all(
            message["role"] in ("system", "user", "assistant") and type(message["content"]) is str
            for message in messages
        ) and isinstance(messages, list):
            return messages
    except json.JSONDecodeError as error:
        reason = _describe_json_error(error)
        raise FlashStreamError(f"{path} is not a saved chat: {reason}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise FlashStreamError(f"{path} is not a saved chat: a JSON list of roles and contents")


class Conversation:
    def __init__(self, model: ChatModel, system: str | None) -> None:
        self._model = model
        self.messages: Messages = [] if system is None else [{"role": "system", "content": system}]
        self.truncated_count = 0  # of old messages that prompts omit

    @property
    def _system_message_count(self) -> int:
        return int(bool(self.messages) and self.messages[0]["role"] == "system")

    def get_visible_messages(self, skip_count: int) -> Messages:
        """Return the system message, and the others after the first `skip_count`."""
        start = self._system_message_count
        return self.messages[:start] + self.messages[start + skip_count :]

    def count_tokens(self, messages: Messages) -> int:
        try:
            return len(self._model.encode_chat(messages))
        except ContextError:
            return 2 * self._model.context

    def fit_to_context(self, line: str, max_tokens: int | None) -> tuple[Messages, int]:
        """Return the prompt's messages for the user's `line`, and how many old ones it omits."""
        question, context = {"role": "user", "content": line}, self._model.context
        max_prompt_tokens = context - min(max_tokens or RESERVED_ANSWER_TOKENS, context // 4)
        skip_count, history = self.truncated_count, self.messages[self._system_message_count :]

        def count_prompt_tokens(start: int) -> int:
            return self.count_tokens([*self.get_visible_messages(start), question])

        if count_prompt_tokens(skip_count) > max_prompt_tokens:
            # Truncating invalidates the cached prefix, so free enough for several turns.
            starts = [
                i for i in range(skip_count + 1, len(history)) if history[i]["role"] == "user"
            ]
            index = bisect_left(starts, True, key=lambda i: count_prompt_tokens(i) <= context // 2)
            skip_count = [*starts, len(history)][index]
        return [*self.get_visible_messages(skip_count), question], skip_count

    def add_turn(self, line: str, answer: str, truncated_count: int) -> None:
        self.messages.append({"role": "user", "content": line})
        self.messages.append({"role": "assistant", "content": answer})
        self.truncated_count = truncated_count

    def reset(self) -> None:
        del self.messages[self._system_message_count :]
        self.truncated_count = 0

    def save(self, path: Path) -> None:
        if path.exists():
            try:
                read_messages(path)
            except FlashStreamError:
                raise FlashStreamError(
                    f"{path} holds something else; choose another name"
                ) from None
        with write_atomically(path, private=True) as file:
            file.write(json.dumps(self.messages, ensure_ascii=False, indent=1).encode())

    def load(self, path: Path) -> None:
        self.messages, self.truncated_count = read_messages(path), 0
